"""Time whole training iterations of ResNet-18 on 32 x 32 images, the host's share included.

python -m benchmarks.resnet_iteration
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from static_optim import KFAC, Hadron

BASELINE = "torch.optim.SGD"
OPTIMIZERS: dict[str, Callable[[nn.Module], torch.optim.Optimizer]] = {
    BASELINE: lambda model: torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9),
    "KFAC": KFAC,
    "Hadron": Hadron,
    'Hadron(backend="plain")': lambda model: Hadron(model, backend="plain"),
}


def normalised_convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = normalised_convolution(inputs, outputs, 3, stride)
        self.second = normalised_convolution(outputs, outputs, 3)
        same = inputs == outputs
        self.shortcut = (
            nn.Identity() if same else normalised_convolution(inputs, outputs, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


def resnet18() -> nn.Module:
    """The form used for CIFAR-10, whose first layer keeps the resolution."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        normalised_convolution(3, 64, 3),
        nn.ReLU(inplace=True),
        *map(ResidualBlock, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 10),
    )


def iteration_timer(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch_size: int
) -> Callable[[int], float]:
    """A function that trains for some iterations and returns their mean milliseconds."""
    images = torch.randn(20, batch_size, 3, 32, 32, device="cuda")
    labels = torch.randint(10, (20, batch_size), device="cuda")

    def run(iterations: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for step in range(iterations):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images[step % 20]), labels[step % 20])
            loss.backward()
            optimizer.step()
        torch.cuda.synchronize()
        elapsed = time.perf_counter() - start
        if not loss.isfinite():
            raise RuntimeError(f"{type(optimizer).__name__} diverged")
        return 1000 * elapsed / iterations

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3, help="of 100 iterations each")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    medians = {}
    for name, build in OPTIMIZERS.items():
        torch.manual_seed(0)
        torch.cuda.reset_peak_memory_stats()
        model = resnet18().cuda()
        run = iteration_timer(model, build(model), arguments.batch_size)
        run(20)
        means = [run(100) for _ in range(arguments.repeats)]
        medians[name] = statistics.median(means)
        print(
            f"{name:24} {medians[name]:6.1f} ms ({min(means):.1f} to {max(means):.1f}), "
            f"{medians[name] / medians[BASELINE]:.2f} x SGD, "
            f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
        )
        del model, run


if __name__ == "__main__":
    main()
