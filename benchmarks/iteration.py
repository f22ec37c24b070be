"""Time whole training iterations, the host's share included.

python -m benchmarks.iteration resnet18    # 128 images of 32 x 32
python -m benchmarks.iteration gpt2        # GPT-2 small from transformers, 4,096 tokens, bfloat16
"""

import argparse
import gc
import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.timing import seconds
from static_optim import KFAC, AdamW, Hadron, Hybrid

Builders = dict[str, Callable[[nn.Module], torch.optim.Optimizer]]
FOR_RESNET: Builders = {
    "torch.optim.SGD": lambda model: torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9),
    "KFAC": KFAC,
    "Hadron": Hadron,
}
FOR_GPT2: Builders = {
    "AdamW": lambda model: AdamW(model.parameters()),
    "Hybrid": Hybrid,
    "Hadron": Hadron,
    'Hybrid(matrices="hadron")': lambda model: Hybrid(model, matrices="hadron"),
}
Task = tuple[nn.Module, Callable[[int], Tensor]]  # a model, and its loss on a batch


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


def classifying() -> Task:
    model, images = resnet18().cuda(), torch.randn(20, 128, 3, 32, 32, device="cuda")
    labels = torch.randint(10, (20, 128), device="cuda")
    return model, lambda step: F.cross_entropy(model(images[step % 20]), labels[step % 20])


def predicting() -> Task:
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        model, tokens = (
            GPT2LMHeadModel(GPT2Config(use_cache=False)),
            torch.randint(50257, (20, 4, 1024)),
        )

    @torch.autocast("cuda", torch.bfloat16)
    def loss_at(step: int) -> Tensor:
        return model(tokens[step % 20], labels=tokens[step % 20]).loss

    return model, loss_at


def mean_ms(task: Task, optimizer: torch.optim.Optimizer, iterations: int) -> float:
    def run() -> None:
        for step in range(iterations):
            optimizer.zero_grad()
            (loss := task[1](step)).backward()
            optimizer.step()
        if not loss.isfinite():
            raise RuntimeError(f"{type(optimizer).__name__} diverged")

    return 1000 * seconds(run) / iterations


def main() -> None:
    tasks = {"resnet18": (classifying, FOR_RESNET), "gpt2": (predicting, FOR_GPT2)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=tasks)
    parser.add_argument("--iterations", type=int, default=30, help="in each of three runs")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    (new_task, builders), medians = tasks[args.model], []
    for name, build in builders.items():
        torch.manual_seed(0)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        task = new_task()
        optimizer = build(task[0])
        mean_ms(task, optimizer, 20)
        means = [mean_ms(task, optimizer, args.iterations) for _ in range(3)]
        medians.append(statistics.median(means))
        print(
            f"{name:26} {medians[-1]:6.1f} ms ({min(means):.1f} to {max(means):.1f}), "
            f"{medians[-1] / medians[0]:.2f} times the first, "
            f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
        )
        del task, optimizer


if __name__ == "__main__":
    main()
