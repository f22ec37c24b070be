"""Plant a bad batch in the small GPT's run, find it in the statistics, and skip it.

python examples/bad_batch.py
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch
from gpt import GPT, load_text, next_byte_loss, sample_batch
from matplotlib.figure import Figure

import static_optim
from static_optim import Statistics

BATCH_SIZE, CONTEXT = 16, 32


class Run(NamedTuple):
    losses: list[float]  # on held-out text, after each step
    statistics: list[Statistics]
    skipped: int


def train(steps: int, bad_step: int, skip_spikes: float | None) -> Run:
    torch.manual_seed(0)
    model, (text, held_out) = GPT(CONTEXT, width=64), load_text()
    optimizer = static_optim.AdamW(
        model.named_parameters(), 5e-3, statistics=True, skip_spikes=skip_spikes
    )
    checked, expected = sample_batch(held_out, BATCH_SIZE, CONTEXT)
    losses, statistics = [], []
    for step in range(steps):
        inputs, targets = sample_batch(text, BATCH_SIZE, CONTEXT)
        if step == bad_step:  # a file of padding, where text should be
            inputs, targets = torch.full_like(inputs, ord(" ")), torch.zeros_like(targets)
        next_byte_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        statistics.append(optimizer.statistics())
        with torch.no_grad():
            losses.append(next_byte_loss(model(checked), expected).item())
    return Run(losses, statistics, int(optimizer.skipped_steps))


def plot(runs: dict[str, Run], layer: str, path: Path) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    *of_norms, of_loss = figure.subplots(1, 3)
    for label, run in runs.items():
        index = run.statistics[0].names.index(layer)
        for axes, key in zip(of_norms, ("grad_norm", "update_norm"), strict=True):
            axes.plot([each[key][index] for each in run.statistics], label=label)
            axes.set(title=f"{key} of {layer}", xlabel="step")
        of_loss.plot(run.losses, label=label)
    of_loss.set(title="validation loss", xlabel="step", ylim=(None, 3.5))
    of_loss.legend()
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> dict[str, Run]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--bad-step", type=int, default=150, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the plot's folder")
    args = parser.parse_args(argv)
    if not 64 <= args.bad_step < args.steps:
        parser.error("--bad-step must be below --steps, and at least the 64 that tell a spike")

    runs = {
        "every step taken": train(args.steps, args.bad_step, None),
        "skip_spikes=6": train(args.steps, args.bad_step, 6.0),
    }
    recorded = runs["every step taken"].statistics
    worst = max(range(args.steps), key=lambda step: recorded[step]["grad_norm"].norm())
    layer = recorded[worst].largest()
    print(f"{recorded[worst]}\nThe gradient was largest at step {worst}, in {layer}.")
    for label, run in runs.items():
        print(f"{label}: {run.skipped} skipped, worst loss since {max(run.losses[worst:]):.3f}")
    args.out.mkdir(parents=True, exist_ok=True)
    plot(runs, layer, args.out / "bad_batch.png")
    print(f"plot: {args.out / 'bad_batch.png'}")
    return runs


if __name__ == "__main__":
    main()
