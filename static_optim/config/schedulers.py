"""Turns ModelZoo's scheduler blocks into curves."""

import dataclasses
import typing
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from static_optim import schedules
from static_optim.config.node import Node, spelling
from static_optim.schedules import Chained, Constant, Curve, ScalePerParam, Sequential

Tags = tuple[str | None, ...]

_CURVES = [
    curve
    for curve in (getattr(schedules, name) for name in schedules.__all__)
    if issubclass(curve, Curve) and curve is not Curve
]
_SCHEDULERS: dict[str, tuple[str, type[Curve]]] = {
    **{f"{curve.__name__}LR": ("lr", curve) for curve in _CURVES},
    **{f"{curve.__name__}WD": ("weight_decay", curve) for curve in _CURVES},
    "ChainedScheduler": ("lr", Chained),
    "CosineAnnealingWarmRestarts": ("lr", schedules.CosineAnnealingWarmRestarts),
}
# What a config calls a curve's argument, where that differs.
_NESTED = {"curve": "scheduler", "curves": "schedulers"}
_KEYS = {
    "weight_decay": _NESTED,
    "lr": {
        **_NESTED,
        "val": "learning_rate",
        "vals": "learning_rates",
        "initial_val": "initial_learning_rate",
        "end_val": "end_learning_rate",
        "base_val": "base_lr",
        "max_val": "max_lr",
    },
}
# Cerebras accepts these, and no value of theirs changes the curve.
_NO_EFFECT: dict[type[Curve], dict[str, Any]] = {
    schedules.Linear: {"cycle": False},
    schedules.Polynomial: {"cycle": False},
    schedules.Cyclic: {"scale_mode": "cycle"},
}


@dataclasses.dataclass(frozen=True)
class Scheduled:
    """A curve for one setting, in the groups with any of `tags`, or in all groups."""

    key: str
    curve: Curve
    tags: Tags | None
    node: Node


@dataclasses.dataclass(frozen=True)
class _Block:
    """A scheduler as written, in either form."""

    key: str
    kind: type[Curve]
    arguments: Node


def read_scheduler(node: Node) -> Scheduled:
    """Reads an entry of `schedulers`."""
    block = _block(node)
    curve = _curve(block, piece=False)
    tags = _tags(block)
    return Scheduled(block.key, curve, tags, block.arguments)


def read_legacy_learning_rate(node: Node) -> Scheduled:
    """Reads a number, a block with a `scheduler` key, or a list of such blocks."""
    if not isinstance(node.value, Mapping | list | tuple):
        with node.blame():
            return Scheduled("lr", Constant(node.read(float)), None, node)

    blocks = [_legacy_block(item) for item in node.items()]
    joins = {
        main.choose(main.read(str).lower().removesuffix("lr"), ("sequential", "chained"), "value")
        for item in node.items()
        if (main := item.get("main_scheduler"))
    }
    if len(joins) > 1:
        node.fail("its entries disagree on main_scheduler")
    with node.blame():
        if joins == {"chained"}:
            curve: Curve = Chained(tuple(_curve(block, piece=True) for block in blocks))
        else:
            curve = _sequence(blocks, None) if len(blocks) != 1 else _curve(blocks[0], piece=True)
    return Scheduled("lr", curve, None, node)


def _block(node: Node) -> _Block:
    name, arguments = node.named_block("scheduler")
    return _Block(*_SCHEDULERS[arguments.choose(name, _SCHEDULERS, "scheduler")], arguments)


def _legacy_block(node: Node) -> _Block:
    named = node.get("scheduler") or node.fail("it needs a 'scheduler' key, such as Linear")
    names = [name for name, (key, _) in _SCHEDULERS.items() if key == "lr"]
    name = spelling(f"{named.value}LR", names) or named.choose(named.value, names, "scheduler")
    return _Block(*_SCHEDULERS[name], node.without("scheduler", "main_scheduler"))


def _children(block: _Block) -> list[_Block]:
    nested = block.arguments.get("schedulers") or block.arguments.get("scheduler")
    children = [_block(item) for item in nested.items()] if nested else []
    for child in children:
        if child.key != block.key:
            child.arguments.fail(f"it schedules {child.key}, inside a scheduler of {block.key}")
    return children


def _tags(block: _Block) -> Tags | None:
    node = block.arguments.get("param_group_tags")
    tags = node.read(tuple[str | None, ...]) if node else None
    if node and not tags:
        node.fail("it selects no group")
    for child in _children(block):
        inner = _tags(child)
        if inner is not None and set(inner) != set(tags or ()):
            child.arguments.fail("param_group_tags belongs on the outermost scheduler")
    return tags


def _curve(block: _Block, piece: bool) -> Curve:
    """Builds a block's curve. Any `piece` of a sequence may give its length as `total_iters`."""
    kind, node = block.kind, block.arguments
    fields = {_KEYS[block.key].get(f.name, f.name): f for f in dataclasses.fields(kind)}
    no_effect = _NO_EFFECT.get(kind, {})
    lengths = ["total_iters"] if piece else []
    given = node.fields([*fields, *no_effect, *lengths, "param_group_tags"])
    for key, field in fields.items():
        if field.default is dataclasses.MISSING and not node.get(key):
            node.fail(f"it needs {key!r}")
    for key, default in no_effect.items():
        if key in given and given[key].read(type(default)) != default:
            given[key].warn("ignored, because it has no effect on Cerebras")

    with node.blame():
        children = _children(block)
        if kind is Sequential:
            return _sequence(children, node.get("milestones"))
        if kind is Chained:
            return Chained(tuple(_piece(child) for child in children))
        if kind is ScalePerParam:
            return ScalePerParam(_curve(_block(given["scheduler"]), piece=False))
        types = typing.get_type_hints(kind)
        values = {f.name: given[k].read(types[f.name]) for k, f in fields.items() if k in given}
        try:
            return kind(**values)
        except ValueError as error:
            # The message starts with the curve's name for the argument, not the config's.
            name, _, rest = str(error).partition(" ")
            raise ValueError(f"{_KEYS[block.key].get(name, name)} {rest}") from error


def _piece(block: _Block) -> Curve:
    if block.kind in (Sequential, ScalePerParam):
        block.arguments.warn("on Cerebras the curves in it stay at step 0; here they advance")
    return _curve(block, piece=True)


def _sequence(blocks: list[_Block], milestones: Node | None) -> Sequential:
    curves = tuple(_piece(block) for block in blocks)
    lengths = []
    for block in blocks[:-1]:
        if length := block.arguments.get("total_iters"):
            lengths.append(length.read(int))
        elif not milestones:
            block.arguments.fail("it needs 'total_iters', to say when the next scheduler starts")
    implied = tuple(accumulate(lengths))
    if not milestones:
        return Sequential(curves, implied)
    stated = milestones.read(tuple[int, ...])
    if len(lengths) == len(blocks) - 1 and stated != implied:
        milestones.fail(f"the total_iters of the schedulers add up to {list(implied)}")
    return Sequential(curves, stated)
