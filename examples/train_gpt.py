"""Train a small GPT on real text with any optimizer of the library.

python examples/train_gpt.py
python examples/train_gpt.py --optimizer Hybrid --text book.txt
python examples/train_gpt.py --config examples/configs/lamb_tags.yaml
"""

import argparse
import math
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch
from gpt import GPT, load_text, next_byte_loss, sample_batch
from matplotlib.figure import Figure
from torch import Tensor
from torch._dynamo.utils import counters
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from tqdm import trange

import static_optim
from static_optim import Optimizer, SophiaG

BATCH_SIZE, CONTEXT = 16, 64
HESSIAN_INTERVAL = 10

# The peak learning rate of each optimizer, and what else it needs to suit this model.
SETTINGS = {
    "Adadelta": dict(lr=1.5),
    "Adafactor": dict(lr=0.1),
    "Adagrad": dict(lr=3e-2),
    "Adam": dict(lr=5e-3),
    "Adamax": dict(lr=2e-2),
    "AdamW": dict(lr=5e-3),
    "AdEMAMix": dict(lr=5e-3),
    "ASGD": dict(lr=0.3),
    "Hadron": dict(lr=5e-2),
    "Hybrid": dict(lr=1e-2),
    "KFAC": dict(lr=0.1),
    "Lamb": dict(lr=5e-2),
    "Lion": dict(lr=1e-3),
    "Muon": dict(lr=1e-2, adjust_lr_fn="match_rms_adamw"),
    "NAdam": dict(lr=1e-2),
    "NorMuon": dict(lr=1e-2, adjust_lr_fn="match_rms_adamw"),
    "Prodigy": dict(lr=1.0, d0=1e-4),
    "RAdam": dict(lr=2e-2),
    "RMSprop": dict(lr=3e-3),
    "Rprop": dict(lr=1e-3, step_sizes=(1e-3, 1e-2)),
    "ScheduleFreeAdamW": dict(lr=1e-2),
    "SGD": dict(lr=0.05, momentum=0.9),
    "Sinkhorn": dict(lr=1e-2),
    "SOAP": dict(lr=1e-2),
    "SophiaG": dict(lr=1e-3, bs=BATCH_SIZE * CONTEXT),
}


@dataclass
class Losses:
    """In nats per byte, by the number of steps taken."""

    training: dict[int, float] = field(default_factory=dict)
    validation: dict[int, float] = field(default_factory=dict)


def build_optimizers(name: str, model: GPT, lr: float | None) -> list[Optimizer]:
    algorithm = getattr(static_optim, name)
    settings = SETTINGS[name] if lr is None else SETTINGS[name] | dict(lr=lr)
    if name in ("Hadron", "Hybrid", "KFAC"):
        return [algorithm(model, **settings)]
    params = list(model.named_parameters())
    if name not in ("Muon", "NorMuon", "Sinkhorn"):
        return [algorithm(params, **settings)]

    # Muon is for the blocks' matrices and Sinkhorn for the others. AdamW takes the rest.
    matrices = {key for key, param in params if param.ndim == 2}
    hidden = {key for key in matrices if key.startswith("blocks.")}
    own = matrices - hidden if name == "Sinkhorn" else hidden
    return [
        algorithm([(key, param) for key, param in params if key in own], **settings),
        static_optim.AdamW(
            [(key, param) for key, param in params if key not in own], settings["lr"]
        ),
    ]


def warm_up_and_decay(optimizer: Optimizer, steps: int) -> LRScheduler:
    warmup = max(1, steps // 10)
    return LambdaLR(optimizer, lambda step: min((step + 1) / warmup, 1 - step / steps))


def describe_paths(optimizers: list[Optimizer]) -> str:
    """How the optimizers step outside a compiler."""
    paths = Counter((path.backend, path.reason) for each in optimizers for path in each.paths())
    return "; ".join(f"{n} tensors through {way} ({why})" for (way, why), n in paths.items())


def train(
    model: GPT,
    optimizers: list[Optimizer],
    schedulers: list[LRScheduler],
    text: tuple[Tensor, Tensor],
    args: argparse.Namespace,
) -> Losses:
    def update() -> None:
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    if args.compile:
        update = torch.compile(update, fullgraph=True)

    def draw(tokens: Tensor, size: int) -> list[Tensor]:
        return [part.to(args.device) for part in sample_batch(tokens, size, CONTEXT, sampler)]

    sampler = torch.Generator().manual_seed(args.seed)
    held_out = draw(text[1], 4 * BATCH_SIZE)
    losses = Losses(validation={0: evaluate(model, *held_out)})
    progress = trange(args.steps, unit="step")
    for step in progress:
        inputs, targets = draw(text[0], BATCH_SIZE)
        if isinstance(sophia := optimizers[0], SophiaG) and step % HESSIAN_INTERVAL == 0:
            estimate_hessian(sophia, model, inputs)
        loss = next_byte_loss(model(inputs), targets)
        loss.backward()
        update()
        for scheduler in schedulers:
            scheduler.step()

        losses.training[step] = loss.item()
        if not math.isfinite(losses.training[step]):
            raise SystemExit(f"The loss is {loss.item()} at step {step}: lower the learning rate.")
        if (step + 1) % 50 == 0 or step + 1 == args.steps:
            with averaged(optimizers[0]):
                losses.validation[step + 1] = evaluate(model, *held_out)
            progress.set_postfix(validation=f"{losses.validation[step + 1]:.3f}")
    return losses


def estimate_hessian(optimizer: SophiaG, model: GPT, inputs: Tensor) -> None:
    """Sophia's extra backward pass, on labels drawn from the model itself."""
    if optimizer.defaults["hessian_interval"] is None:  # or else the step makes its own estimate
        optimizer.sampled_label_loss(model(inputs)).backward()
        optimizer.schedule_hessian_update()
        optimizer.zero_grad()


def averaged(optimizer: Optimizer) -> AbstractContextManager[None]:
    """A schedule-free optimizer is evaluated with the average of its weights, as is an `ema`."""
    has_average = isinstance(optimizer, static_optim.ScheduleFreeAdamW) or optimizer.options.ema
    return optimizer.averaged() if has_average else nullcontext()


@torch.no_grad()
def evaluate(model: GPT, inputs: Tensor, targets: Tensor) -> float:
    return next_byte_loss(model(inputs), targets).item()


def plot(losses: Losses, title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*losses.training.items(), strict=True), alpha=0.5, label="training")
    axes.plot(*zip(*losses.validation.items(), strict=True), marker="o", label="validation")
    axes.set(title=title, xlabel="step", ylabel="loss (nats per byte)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=130)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Train a small GPT on real text.")
    names = {name.lower(): name for name in SETTINGS}
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--optimizer",
        type=lambda name: names.get(name.lower(), name),
        choices=SETTINGS,
        help="default: AdamW",
    )
    source.add_argument("--config", type=Path, help="a ModelZoo YAML with optimizer and schedule")
    parser.add_argument("--lr", type=float, help="the peak; each optimizer has its own default")
    parser.add_argument("--steps", type=int, default=600, help="default: %(default)s")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"]
    )
    parser.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="run the optimizer's step as one graph; the default on the CPU",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the plot's folder")
    return parser


def main(argv: list[str] | None = None) -> Losses:
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.config and args.lr is not None:
        parser.error("--lr cannot be used with --config, which sets the learning rate")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU")
    if args.compile is None:
        args.compile = args.device == "cpu"

    torch.manual_seed(args.seed)
    model = GPT(CONTEXT).to(args.device)
    name = args.config.stem if args.config else args.optimizer or "AdamW"
    try:
        text = load_text(args.text)
        if len(text[1]) <= CONTEXT:
            raise ValueError(f"{args.text} is too short: it needs {10 * CONTEXT + 1} bytes")
        if args.config:
            optimizer, scheduler = static_optim.from_config(args.config, model)
            optimizers, schedulers = [optimizer], [scheduler]
        else:
            optimizers = build_optimizers(name, model, args.lr)
            schedulers = [warm_up_and_decay(optimizer, args.steps) for optimizer in optimizers]
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    title = " and ".join(type(optimizer).__name__ for optimizer in optimizers)
    size = sum(param.numel() for param in model.parameters())
    print(f"{title} on {args.device}: {size:,} parameters, {len(text[0]):,} bytes of text")
    if args.compile:
        print("optimizer step: compiled by Inductor, during the first step")
    else:
        print(f"optimizer step: eager, {describe_paths(optimizers)}")

    graphs_before = counters["stats"]["unique_graphs"]
    losses = train(model, optimizers, schedulers, text, args)
    path = args.out / f"gpt_{name.lower()}.png"
    plot(losses, f"A byte-level GPT with {title}", path)
    print(f"validation loss: {losses.validation[0]:.3f} -> {losses.validation[args.steps]:.3f}")
    print(f"graphs compiled: {counters['stats']['unique_graphs'] - graphs_before}")
    print(f"plot: {path}")
    return losses


if __name__ == "__main__":
    main()
