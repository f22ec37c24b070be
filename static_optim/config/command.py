"""`static-optim config FILE`: shows what a config resolves to."""

import argparse
import dataclasses
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from static_optim.config.node import ConfigError
from static_optim.config.recipe import Recipe
from static_optim.config.schedulers import Scheduled
from static_optim.schedules import Chained, Curve, ScalePerParam, Sequential

_ENDLESS_CURVE_STEPS = 1000
_PLOTTED_POINTS = 2000
_MOST_LEGEND_ENTRIES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a ModelZoo YAML file, whole or just the block")
    parser.add_argument(
        "--plot",
        nargs="?",
        const=Path("schedule.png"),
        type=Path,
        metavar="IMAGE",
        help="draw the schedules (default: schedule.png)",
    )
    parser.add_argument("--steps", type=int, help="steps to show (default: the schedules' length)")
    parser.add_argument("--phase", type=int, help="which trainer, from 0, if there are several")


def run(args: argparse.Namespace) -> int:
    try:
        if args.steps is not None and args.steps < 1:
            raise ConfigError(f"--steps must be at least 1, got {args.steps}")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            recipe = Recipe.read(args.file, args.phase)
        for warning in caught:
            print(f"warning: {warning.message}", file=sys.stderr)
        _try_constructor(recipe)
        lengths = [_length(one.curve) for one in recipe.schedules]
        steps = args.steps or max(lengths, default=0) or _ENDLESS_CURVE_STEPS
        print("\n".join(_describe(recipe, steps)))
        if args.plot:
            _plot(recipe, steps, args.plot)
            print(f"saved {args.plot}")
    except (ValueError, OSError, ImportError, OverflowError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _try_constructor(recipe: Recipe) -> None:
    """Only the optimizer knows its valid ranges, and a single matrix suits any of them."""
    with recipe.node.blame(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        recipe.optimizer([torch.zeros(8, 8, requires_grad=True)], **recipe.settings())


def _describe(recipe: Recipe, steps: int) -> Iterator[str]:
    yield f"{recipe.name}: static_optim.{recipe.optimizer.__name__}"
    for name, value in recipe.settings().items():
        if name in recipe.arguments or value is not None:
            scheduled = any(one.key == name and not one.tags for one in recipe.schedules)
            yield f"  {name} = {'scheduled' if scheduled else repr(value)}"
    for tag, globs in recipe.grouping.globs.items():
        yield f"tag {tag}: {', '.join(glob.value for glob in globs)}"
    for name, scale in recipe.grouping.lr_scales.items():
        yield f"lr scale of {name}: {scale.read(float):g}"
    for one in recipe.schedules:
        yield f"{_title(one)}:"
        yield from _outline(one.curve, "  ")
        samples = sorted({round(steps * quarter / 4) for quarter in range(5)})
        yield "  " + ", ".join(f"step {step}: {one.curve(step):.4g}" for step in samples)


def _title(one: Scheduled) -> str:
    return f"{one.key} of {', '.join(tag or 'untagged' for tag in one.tags or ['all groups'])}"


def _outline(curve: Curve, indent: str, prefix: str = "") -> Iterator[str]:
    if isinstance(curve, ScalePerParam):
        yield f"{indent}{prefix}times each group's scale:"
        yield from _outline(curve.curve, indent + "  ")
    elif isinstance(curve, Sequential):
        for start, piece in zip([0, *curve.milestones], curve.curves, strict=True):
            yield from _outline(piece, indent, f"{prefix}from step {start}: ")
    else:
        yield f"{indent}{prefix}{curve}"


def _length(curve: Curve) -> int:
    """The steps in which a curve shows its shape, or 0 if it has no natural length."""
    if isinstance(curve, ScalePerParam):
        return _length(curve.curve)
    if isinstance(curve, Chained):
        return max(map(_length, curve.curves))
    settings = {field.name: getattr(curve, field.name) for field in dataclasses.fields(curve)}
    start = max(settings.get("milestones", ()), default=0)
    if isinstance(curve, Sequential):
        return start + (_length(curve.curves[-1]) or start)
    for name in ("total_iters", "total_steps", "T_max"):
        if settings.get(name):
            return settings[name]
    periods = [
        settings.get(name, 0) for name in ("T_0", "step_size", "step_size_up", "warmup_steps")
    ]
    return max(start + start // 4, 6 * max(periods) if max(periods) > 1 else 0)


def _plot(recipe: Recipe, steps: int, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("--plot needs matplotlib: pip install matplotlib") from error

    keys = sorted({"lr", *(one.key for one in recipe.schedules)})
    figure = Figure(figsize=(7, 3 * len(keys)), layout="constrained")
    figure.suptitle(recipe.name)
    points = sorted({round(steps * i / _PLOTTED_POINTS) for i in range(_PLOTTED_POINTS + 1)})
    for row, key in enumerate(keys, start=1):
        axes = figure.add_subplot(len(keys), 1, row, xlabel="step", ylabel=key)
        schedules = [one for one in recipe.schedules if one.key == key]
        for one in schedules:
            axes.plot(points, [one.curve(step) for step in points], label=_title(one))
        if not schedules:
            axes.plot([0, steps], [recipe.settings()[key]] * 2)
        elif len(schedules) <= _MOST_LEGEND_ENTRIES and any(one.tags for one in schedules):
            axes.legend()
    figure.savefig(path, dpi=120)
