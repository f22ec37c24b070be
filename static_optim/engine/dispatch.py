"""The one place where a backend is chosen."""

import importlib.util
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from static_optim import torch_private
from static_optim.engine.memory import is_ordinary
from static_optim.engine.plain import PlainRunner
from static_optim.engine.sliced import SlicedRunner
from static_optim.engine.slots import Runner, Slot, Unsupported
from static_optim.options import Backend
from static_optim.rules.algorithm import Rule


class Path(NamedTuple):
    """How one parameter is updated outside a compiler, and why."""

    parameter: str
    backend: str  # "triton" or "plain"
    reason: str


class Choice(NamedTuple):
    """Slots with equal choices share a runner."""

    runner: Callable[[list[Slot], Rule | None], Runner]
    key: Hashable = None


@dataclass
class Batch:
    runner: Runner
    indices: list[int] | None  # of its slots among the plan's, or None for all of them


def traced_batches(slots: list[Slot], rule: Rule | None) -> list[Batch]:
    """What a compiler sees: torch operators and nothing else."""
    return [Batch(PlainRunner(slots, rule), None)]


def eager_batches(slots: list[Slot], rule: Rule | None, backend: Backend) -> list[Batch]:
    members: dict[tuple[int, Choice], list[int]] = {}
    for index, slot in sorted(enumerate(slots), key=lambda pair: pair[1].turn):
        members.setdefault((slot.turn, choose(slot, rule, backend)[0]), []).append(index)
    return [
        Batch(
            choice.runner([slots[i] for i in indices], rule), indices if len(members) > 1 else None
        )
        for (_, choice), indices in members.items()
    ]


def choose(slot: Slot, rule: Rule | None, backend: Backend) -> tuple[Choice, Path]:
    try:
        choice, kernel = _choose_kernel(slot, rule, backend)
    except Unsupported as obstacle:
        if backend == "triton":
            raise ValueError(f'backend="triton" cannot update {slot.name}: {obstacle}') from None
        sliced = is_ordinary(slot.param) and SlicedRunner.accepts(slot, rule)
        choice = Choice(SlicedRunner if sliced else PlainRunner)
        return choice, Path(slot.name, "plain", str(obstacle))
    return choice, Path(slot.name, "triton", kernel)


def _choose_kernel(slot: Slot, rule: Rule | None, backend: Backend) -> tuple[Choice, str]:
    if backend == "plain":
        raise Unsupported('backend="plain" was asked for')
    interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if slot.param.device.type != ("cpu" if interpreted else "cuda"):
        raise Unsupported(f"it is on {slot.param.device}")
    if not is_ordinary(slot.param):
        raise Unsupported(f"it is a {type(slot.param).__name__}")
    if importlib.util.find_spec("triton") is None:
        raise Unsupported("triton is not installed")
    from static_optim_backends import readiness

    if obstacle := readiness.obstacle(slot.param.device):
        if backend == "auto":
            torch_private.warn_once(
                f"static_optim cannot use its CUDA kernels: {obstacle}. Results are the same "
                "without them, but steps take longer."
            )
        raise Unsupported(obstacle)
    from static_optim_backends import cuda

    return cuda.choose(slot, rule)


def place(param: Tensor | None, tensors: Iterable[Tensor]) -> None:
    """Tell a platform that spreads tensors over devices that these belong with `param`, if any."""
    if is_spmd(tensors := list(tensors)):
        from static_optim_backends import xla

        xla.replicate(tensors) if param is None else xla.shard_like(param, tensors)


def awaits_marking(params: Sequence[Tensor]) -> bool:
    """Whether XLA's SPMD is on, and none of these has been told how it is sharded."""
    from static_optim_backends import xla

    return xla.is_spmd() and not any(map(xla.is_marked, params))


def is_spmd(tensors: Sequence[Tensor]) -> bool:
    if not (tensors and tensors[0].device.type == "xla"):
        return False
    from static_optim_backends import xla

    return xla.is_spmd()


def step_context(slots: list[Slot]) -> AbstractContextManager[Any]:
    """What the platform wants around a step."""
    if torch.compiler.is_dynamo_compiling() or not _on_xla(slots):
        return nullcontext()
    from static_optim_backends import xla

    for slot in slots:  # parameters may have been sharded since
        place(slot.param, slot.state.values())
    return xla.Float32Products()


def _on_xla(slots: list[Slot]) -> bool:
    return bool(slots) and slots[0].param.device.type == "xla"
