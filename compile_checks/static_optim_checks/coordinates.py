"""`static-optim coordinates`: whether a step changes each layer equally at every width."""

import argparse
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import static_optim
from static_optim.algorithms import routing

from .command import imported, keyword
from .models import by_width
from .subject import start_training, takes_model
from .sweep import factory_named
from .workload import Workload

Changes = dict[str, list[float]]  # for each layer, a number for each width
LARGEST_SPREAD = 1.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("optimizer", metavar="NAME", help="one of ours, or MODULE:NAME")
    add("--model", metavar="MODULE:NAME", help="takes a width, and returns (model, batch, loss)")
    add("--widths", type=int, nargs="+", default=[64, 256, 1024], help="the first is the base")
    add("--step", type=int, default=3, help="which step to measure (%(default)s)")
    add("--arg", action="append", default=[], type=keyword, metavar="NAME=VALUE", help="repeatable")
    add("--no-mup", action="store_true", help="use one rate at all widths")
    add("--plot", type=Path, metavar="FILE", help="draw the changes against the width")
    parser.set_defaults(refuse=parser.error)


def run(args: argparse.Namespace) -> int:
    """Return 0 if each hidden layer's change stays within `LARGEST_SPREAD`, and otherwise 1."""
    try:
        if len(set(args.widths)) < 2 or min(*args.widths, args.step) < 1:
            raise ValueError("It needs two different --widths and a --step, all of at least 1.")
        build = imported(args.model) if args.model else by_width
        factory = factory_named(args.optimizer)
        changes, hidden = measure(
            lambda width: Workload(*build(width)),
            lambda model, groups: _optimizer(factory, dict(args.arg), model, groups),
            args.widths,
            args.step,
            uses_mup=not args.no_mup,
        )
        print(table(changes, hidden, args.widths))
        if args.plot:
            plot(changes, hidden, args.widths, f"{args.optimizer}, step {args.step}", args.plot)
    except (ImportError, OSError, TypeError, ValueError) as error:
        args.refuse(str(error))
    worst = max((spread(changes[name]) for name in hidden), default=math.inf)
    print(f"The hidden layers' changes differ by up to {worst:.2f} times; {LARGEST_SPREAD} passes.")
    return int(not worst <= LARGEST_SPREAD)


def measure(
    build: Callable[[int], Workload],
    optimizer_for: Callable[[nn.Module, list[dict[str, Any]]], Optimizer],
    widths: Sequence[int],
    step: int,
    uses_mup: bool = True,
) -> tuple[Changes, list[str]]:
    """How far that step moves each layer's output for the same input, and the hidden layers."""
    changes: Changes = {}
    base = build(widths[0]).model
    for width in widths:
        torch.manual_seed(0)
        model, batch, loss = build(width)
        groups = static_optim.mup_groups(model, base if uses_mup else model)
        optimizer = optimizer_for(model, groups)
        for _ in range(step - 1):
            loss(model, batch).backward()
            optimizer.step()
            model.zero_grad()
        for name, change in _changes_in_a_step(Workload(model, batch, loss), optimizer).items():
            changes.setdefault(name, []).append(change)

    wide, narrow = dict(model.named_parameters()), dict(base.named_parameters())
    matrices = [x.name for x in routing.route(model, {}).values() if x.purpose == routing.MATRICES]
    grown = {name.rpartition(".")[0] for name in matrices if wide[name].shape != narrow[name].shape}
    return changes, [name for name in changes if name in grown]


def _optimizer(
    factory: Callable[..., Any], arguments: dict[str, Any], model: nn.Module, groups: list[Any]
) -> Optimizer:
    try:
        optimizer = factory([dict(group) for group in groups], **arguments)
    except ValueError:  # it may take matrices alone
        matrices = [{**g, "params": [p for p in g["params"] if p.ndim == 2]} for g in groups]
        for group in matrices:
            del group["param_names"]
        optimizer = factory([group for group in matrices if group["params"]], **arguments)
    if takes_model(factory):
        optimizer.attach(model)
    start_training(optimizer)
    return optimizer


def _changes_in_a_step(workload: Workload, optimizer: Optimizer) -> dict[str, float]:
    model, batch, loss = workload
    layers = {
        layer: name
        for name, layer in model.named_modules()
        if any(param.ndim > 1 for param in layer.parameters(recurse=False))
    }
    calls: dict[nn.Module, Any] = {}

    def note(layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        calls[layer] = args, kwargs

    def output_of(layer: nn.Module) -> Tensor:
        with torch.no_grad():
            output = layer.forward(*calls[layer][0], **calls[layer][1])
        return (output[0] if isinstance(output, tuple) else output).double()

    handles = [layer.register_forward_hook(note, with_kwargs=True) for layer in layers]
    loss(model, batch).backward()
    for handle in handles:
        handle.remove()
    before = {layer: output_of(layer) for layer in calls}
    optimizer.step()
    return {layers[x]: (output_of(x) - before[x]).square().mean().sqrt().item() for x in calls}


def spread(changes: list[float]) -> float:
    """The largest over the least. A layer that did not move, or not finitely, shows nothing."""
    is_measured = all(0 < change < math.inf for change in changes)
    return max(changes) / min(changes) if is_measured else math.inf


def table(changes: Changes, hidden: list[str], widths: Sequence[int]) -> str:
    """`growth` is the power of the width by which a layer's change rises."""
    rows = [["layer", *map(str, widths), "spread", "growth", ""]]
    for name, own in changes.items():
        growth = math.nan
        if spread(own) < math.inf:
            logarithms = [list(map(math.log, each)) for each in (widths, own)]
            growth = statistics.linear_regression(*logarithms).slope
        cells = [*(f"{x:.3g}" for x in own), f"{spread(own):.2f}", f"{growth:+.2f}"]
        rows.append([name, *cells, "hidden" * (name in hidden)])
    sizes = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, sizes)).rstrip() for row in rows)


def plot(
    changes: Changes, hidden: list[str], widths: Sequence[int], title: str, path: Path
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="width", ylabel="change of the output (RMS)")
    for name, own in changes.items():
        axes.loglog(widths, own, "o-" if name in hidden else ".--", label=name)
    axes.minorticks_off()
    axes.set_xticks(widths, list(map(str, widths)))
    figure.legend(loc="outside right center", fontsize="small")
    figure.savefig(path, dpi=120)
