"""Train a small CNN on scikit-learn's digits with five optimizers, and plot the curves.

python examples/train_digits.py
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LinearLR

from static_optim import KFAC, SGD, AdamW, Hadron, Muon, Optimizer

Examples = tuple[Tensor, Tensor]  # inputs and labels

BATCH_SIZE = 64
# Found by benchmarks/curvature_comparison.py.
LEARNING_RATES = {"SGD": 0.1, "AdamW": 0.01, "Muon": 0.003, "KFAC": 0.03, "Hadron": 0.01}


def load_images() -> tuple[Examples, Examples]:
    """1,437 training and 360 validation images of 8 x 8 pixels."""
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[order, None]
    labels = torch.tensor(digits.target)[order]
    return (images[360:], labels[360:]), (images[:360], labels[:360])


def build_cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding="same"),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 32, 3, padding="same"),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 64),
        nn.ReLU(inplace=True),
        nn.Linear(64, 10),
    )


def build_optimizers(name: str, model: nn.Module, lr: float, **settings: object) -> list[Optimizer]:
    if name == "SGD":
        return [SGD(model.parameters(), lr, momentum=0.9)]
    if name == "AdamW":
        return [AdamW(model.parameters(), lr, weight_decay=0)]
    if name == "Muon":  # for the hidden matrices, with AdamW for the rest
        layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
        hidden = [layer.weight for layer in layers[:-1]]
        rest = [param for param in model.parameters() if not any(param is h for h in hidden)]
        muon = Muon(hidden, lr, weight_decay=0, adjust_lr_fn="match_rms_adamw")
        return [muon, AdamW(rest, lr, weight_decay=0)]
    return [{"KFAC": KFAC, "Hadron": Hadron}[name](model, lr, **settings)]


def train(
    model: nn.Module, optimizers: list[Optimizer], draw: Callable[[], Examples], steps: int
) -> Iterator[int]:
    """Yield after each step, while the learning rate falls in a line to zero."""
    schedulers = [LinearLR(optimizer, 1.0, 0.0, steps) for optimizer in optimizers]
    for step in range(1, steps + 1):
        model.zero_grad()
        loss_on(model, draw()).backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
        yield step


def loss_on(model: nn.Module, examples: Examples) -> Tensor:
    inputs, labels = examples
    return F.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


def draw_batch(examples: Examples) -> Examples:
    chosen = torch.randint(len(examples[0]), (BATCH_SIZE,))
    return examples[0][chosen], examples[1][chosen]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--plot", type=Path, default=Path("runs/digits.png"))
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")

    training, validation = load_images()
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = dict(zip(("training", "validation"), figure.subplots(1, 2), strict=True))
    for name, lr in LEARNING_RATES.items():
        torch.manual_seed(0)
        model = build_cnn()
        optimizers = build_optimizers(name, model, lr)
        curves: dict[str, dict[int, float]] = {"training": {}, "validation": {}}
        for step in train(model, optimizers, lambda: draw_batch(training), arguments.steps):
            if step % 10 == 0 or step in (1, arguments.steps):
                with torch.no_grad():
                    curves["training"][step] = loss_on(model, training).item()
                    curves["validation"][step] = loss_on(model, validation).item()
        for split, curve in curves.items():
            panels[split].plot(list(curve), list(curve.values()), label=name)
        accuracy = (model(validation[0]).argmax(1) == validation[1]).float().mean()
        print(f"{name:7} validation loss {curves['validation'][step]:.4f}, accuracy {accuracy:.1%}")

    for split, panel in panels.items():
        panel.set(xlabel="step", ylabel=f"{split} loss", yscale="log")
    panels["validation"].legend()
    arguments.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.plot, dpi=110)
    print(f"Saved {arguments.plot}")


if __name__ == "__main__":
    main()
