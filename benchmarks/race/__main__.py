"""Train a GPT of 27M weights with each optimizer, and plot the validation loss.

The rates of the matrices, the embedding, the head and the gains are tuned in turn on seed 0, by
factors of 2. The results are those of other seeds. AdamW is also tuned for twice the steps, and
that loss is the target: the best recipe is then given just enough steps to reach it. Finished runs
are kept in --out, so an interrupted race goes on where it stopped.
"""

import argparse
import json
from bisect import bisect_left
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import mean

import torch
from matplotlib.figure import Figure

from benchmarks import corpus
from benchmarks.race.model import GPT
from benchmarks.race.recipes import RECIPES, Rates
from benchmarks.race.training import BATCH, VALIDATION_BATCHES, Point, train

MOST_MOVES = 3  # of one rate, in one direction
STRIDE = 20  # of the steps that are tried for reaching the target
TARGET = "AdamW, the target"
Curve = list[Point]


class Race:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.path = args, args.out / "race.json"
        self.runs = json.loads(self.path.read_text()) if self.path.exists() else {}
        texts = partial(corpus.pieces_of, args.text) if args.text else corpus.installed_source
        count = (VALIDATION_BATCHES + 2 * args.steps) * BATCH
        self.windows = cache(lambda: corpus.windows(count, texts).to(args.device))

    def run(self, name: str, rates: Rates, steps: int, seed: int) -> Curve:
        args = self.args
        key = f"{name}, rates {rates}, {steps} steps, seed {seed}"
        runs = self.runs.setdefault(
            f"{args.text or 'source'}, {args.steps}, {args.width}, {args.depth}", {}
        )
        if key not in runs:
            torch.manual_seed(seed)
            model = GPT(args.width, args.depth).to(args.device)
            runs[key] = train(RECIPES[name], rates, steps, seed, self.windows(), model)
            self.path.write_text(json.dumps(self.runs))
            print(f"{key}: {runs[key][-1][2]:.4f} in {runs[key][-1][1]:.2f} s", flush=True)
        return [Point(*point) for point in runs[key]]

    def unseen(self, name: str, rates: Rates, steps: int) -> list[Curve]:
        return [self.run(name, rates, steps, 1 + seed) for seed in range(self.args.seeds)]

    def tuned_rates(self, name: str, steps: int) -> Rates:
        return tuned(lambda rates: self.run(name, rates, steps, 0)[-1].loss, RECIPES[name].start)

    def steps_to_reach(self, target: float, name: str, rates: Rates) -> int | None:
        """The fewest with which the search's seed ends at that loss. The schedule fits each run."""
        counts = range(STRIDE, 2 * self.args.steps + 1, STRIDE)
        index = bisect_left(
            counts, True, key=lambda n: self.run(name, rates, n, 0)[-1].loss <= target
        )
        return counts[index] if index < len(counts) else None


def tuned(loss_at: Callable[[Rates], float], start: Rates) -> Rates:
    """Each rate in turn is doubled, or else halved, for as long as that helps."""
    best, loss_at = start, cache(loss_at)
    for role in start._fields:
        for factor in (2, 0.5):
            for _ in range(MOST_MOVES):
                moved = best._replace(**{role: factor * getattr(best, role)})
                if not loss_at(moved) < loss_at(best):
                    break
                best = moved
    return best


def final_loss(curves: list[Curve]) -> float:
    return mean(curve[-1].loss for curve in curves)


def duration(curves: list[Curve]) -> float:
    return mean(curve[-1].seconds for curve in curves)


def row(label: str, rates: Rates, curves: list[Curve]) -> str:
    losses, steps = ", ".join(f"{curve[-1].loss:.3f}" for curve in curves), curves[0][-1].step
    cells = [
        label,
        str(rates),
        f"{steps:,}",
        f"{final_loss(curves):.3f}",
        losses,
        f"{duration(curves):.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def plot(results: dict[str, tuple[Rates, list[Curve]]], target: float, path: Path) -> None:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    lowest = min(final_loss(curves) for _, curves in results.values())
    for axes, unit in zip(figure.subplots(1, 2, sharey=True), ("step", "seconds"), strict=True):
        for label, (_, curves) in results.items():
            points = list(zip(*curves, strict=True))
            across = [mean(getattr(each, unit) for each in seeds) for seeds in points]
            losses = [mean(each.loss for each in seeds) for seeds in points]
            axes.plot(across, losses, marker=".", label=label)
        axes.axhline(target, color="black", linewidth=0.7)
        axes.set(xlabel=unit, ylim=(lowest - 0.05, lowest + 2))
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="validation loss")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=100)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.race", description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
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
    entries = {name: (name, args.steps) for name in args.recipes} | {
        TARGET: ("AdamW", 2 * args.steps)
    }
    searched = {}  # every choice is made by these runs, on seed 0
    for label, (name, steps) in entries.items():
        rates = race.tuned_rates(name, steps)
        searched[label] = race.run(name, rates, steps, 0)[-1].loss
        results[label] = rates, race.unseen(name, rates, steps)
    reference, target = results[TARGET][1], searched.pop(TARGET)
    # The best has the lowest loss among those whose steps cost about as much as AdamW's.
    cheap = [name for name in searched if duration(results[name][1]) < 0.6 * duration(reference)]
    best, curves = min(cheap or searched, key=searched.__getitem__), None
    if steps := race.steps_to_reach(target, best, rates := results[best][0]):
        curves = race.unseen(best, rates, steps)
        results[f"{best}, to the target"] = rates, curves

    results = dict(sorted(results.items(), key=lambda pair: final_loss(pair[1][1])))
    print("| Recipe | Rates | Steps | Loss | By seed | Seconds |\n|---|---|---|---|---|---|")
    print("\n".join(row(label, *result) for label, result in results.items()))
    if curves:
        share = duration(curves) / duration(reference)
        gap = final_loss(curves) - final_loss(reference)
        print(f"{best} ends {gap:+.3f} from the target, in {share:.3f} of AdamW's time")
    plot(results, final_loss(reference), args.out / "race.png")


if __name__ == "__main__":
    torch.set_float32_matmul_precision("high")
    main()
