"""Train a GPT of 27M weights with each optimizer, and plot the validation loss.

Each rate is tuned on the first seed, by factors of 2, until both its neighbours are worse or four
rates have been tried. AdamW is also tuned for twice the steps, and that loss is the target: the
best recipe is then given just enough steps to reach it. Finished runs are kept in --out, so an
interrupted race goes on where it stopped.
"""

import argparse
import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import mean

import torch
from matplotlib.figure import Figure

from benchmarks import corpus
from benchmarks.race.model import GPT
from benchmarks.race.recipes import PEERS, RECIPES
from benchmarks.race.training import BATCH, VALIDATION_BATCHES, Point, train

MOST_RATES = 4
STRIDE = 20  # of the steps that are tried for reaching the target
Curve = list[Point]


class Race:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.path = args, args.out / "race.json"
        self.runs = json.loads(self.path.read_text()) if self.path.exists() else {}
        texts = partial(corpus.pieces_of, args.text) if args.text else corpus.installed_source
        count = (VALIDATION_BATCHES + 2 * args.steps) * BATCH
        self.windows = cache(lambda: corpus.windows(count, texts).to(args.device))

    def run(self, name: str, rate: float, steps: int, seed: int) -> Curve:
        args = self.args
        key = f"{name}, rate {rate:g}, {steps} steps, seed {seed}"
        runs = self.runs.setdefault(
            f"{args.text or 'source'}, {args.steps}, {args.width}, {args.depth}", {}
        )
        if key not in runs:
            torch.manual_seed(seed)
            model = GPT(args.width, args.depth).to(args.device)
            runs[key] = train((RECIPES | PEERS)[name], rate, steps, seed, self.windows(), model)
            self.path.write_text(json.dumps(self.runs))
            print(f"{key}: {runs[key][-1][2]:.4f} in {runs[key][-1][1]:.2f} s", flush=True)
        return [Point(*point) for point in runs[key]]

    def seeds(self, name: str, rate: float, steps: int) -> list[Curve]:
        return [self.run(name, rate, steps, seed) for seed in range(self.args.seeds)]

    def tuned_rate(self, name: str, steps: int) -> float:
        return tuned(
            lambda rate: self.run(name, rate, steps, 0)[-1].loss, (RECIPES | PEERS)[name].rate
        )

    def reaching(self, reference: list[Curve], name: str, rate: float) -> list[Curve] | None:
        """Runs that are just long enough for the reference's loss. The schedule fits each."""

        def suffice(steps: int, seeds: int) -> bool:
            curves = [self.run(name, rate, steps, seed) for seed in range(seeds)]
            return final_loss(curves) <= final_loss(reference[:seeds])

        steps = self.args.steps
        while steps > STRIDE and suffice(steps, 1) and suffice(steps - STRIDE, 1):
            steps -= STRIDE
        for longer in range(steps, 2 * self.args.steps + 1, STRIDE):
            if suffice(longer, 1) and suffice(longer, len(reference)):
                return self.seeds(name, rate, longer)
        return None


def tuned(loss_at: Callable[[float], float], start: float) -> float:
    losses = {start: loss_at(start)}
    while len(losses) < MOST_RATES:
        best = min(losses, key=losses.__getitem__)
        if not (untried := [rate for rate in (2 * best, best / 2) if rate not in losses]):
            break
        losses[untried[0]] = loss_at(untried[0])
    return min(losses, key=losses.__getitem__)


def final_loss(curves: list[Curve]) -> float:
    return mean(curve[-1].loss for curve in curves)


def duration(curves: list[Curve]) -> float:
    return mean(curve[-1].seconds for curve in curves)


def row(label: str, rate: float, curves: list[Curve]) -> str:
    losses, steps = ", ".join(f"{curve[-1].loss:.3f}" for curve in curves), curves[0][-1].step
    cells = [
        label,
        f"{rate:g}",
        f"{steps:,}",
        f"{final_loss(curves):.3f}",
        losses,
        f"{duration(curves):.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def plot(results: dict[str, tuple[float, list[Curve]]], target: float, path: Path) -> None:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    lowest = min(final_loss(curves) for _, curves in results.values())
    for axes, unit in zip(figure.subplots(1, 2, sharey=True), ("step", "seconds"), strict=True):
        for index, (label, (_, curves)) in enumerate(results.items()):
            points = list(zip(*curves, strict=True))
            across = [mean(getattr(each, unit) for each in seeds) for seeds in points]
            losses = [mean(each.loss for each in seeds) for seeds in points]
            axes.plot(across, losses, "-" if index < 10 else "--", marker=".", label=label)
        axes.axhline(target, color="black", linewidth=0.7)
        axes.set(xlabel=unit, ylim=(lowest - 0.05, lowest + 2))
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="validation loss")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=100)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.race", description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES | PEERS, default=list(RECIPES))
    parser.add_argument("--text", type=Path, help="by default, the Python source that is installed")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--depth", type=int, default=6)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    args = parser.parse_args(argv)
    if args.text and not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    args.out.mkdir(parents=True, exist_ok=True)

    race, results = Race(args), {}
    entries = {name: (name, args.steps) for name in args.recipes}
    for label, (name, steps) in (
        entries | {"AdamW, the target": ("AdamW", 2 * args.steps)}
    ).items():
        rate = race.tuned_rate(name, steps)
        results[label] = rate, race.seeds(name, rate, steps)
    reference = results["AdamW, the target"][1]
    # The best has the lowest loss among those whose steps cost about as much as AdamW's.
    cheap = [name for name in entries if duration(results[name][1]) < 0.6 * duration(reference)]
    best = min(cheap or entries, key=lambda name: final_loss(results[name][1]))
    if curves := race.reaching(reference, best, results[best][0]):
        results[f"{best}, to the target"] = results[best][0], curves

    results = dict(sorted(results.items(), key=lambda pair: final_loss(pair[1][1])))
    print("| Recipe | Rate | Steps | Loss | By seed | Seconds |\n|---|---|---|---|---|---|")
    print("\n".join(row(label, *result) for label, result in results.items()))
    if curves:
        share = duration(curves) / duration(reference)
        print(f"{best} reaches the target in {share:.3f} of AdamW's time")
    plot(results, final_loss(reference), args.out / "race.png")


if __name__ == "__main__":
    torch.set_float32_matmul_precision("high")  # TF32, for the peers' products
    main()
