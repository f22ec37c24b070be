"""Everything about a step that is the same from one step to the next."""

import hashlib
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor

from static_optim import torch_private
from static_optim.distributed.layout import local, placement_of
from static_optim.engine.dispatch import Batch, Path, choose, eager_batches, traced_batches
from static_optim.engine.listwise import compiled_batches
from static_optim.engine.memory import is_ordinary, turns
from static_optim.engine.plain import total
from static_optim.engine.slots import Control, Gradients, Slot, share
from static_optim.engine.snapshot import AttachedGradients, Watch
from static_optim.hyperparameters import Mirror
from static_optim.options import Backend
from static_optim.rules.algorithm import Rule
from static_optim.runtime.groups import ParamGroup


class Plan:
    """The slots, the runners that serve them, and cheap tests that both are still right."""

    def __init__(
        self,
        groups: list[ParamGroup],
        mirrors: list[Mirror],
        slots: list[Slot],
        idle: list[Tensor],
        backend: Backend,
    ) -> None:
        self.slots, self.idle, self.backend = slots, idle, backend
        self.groups, self.mirrors = list(groups), mirrors
        self.origins = [group.origin for group in groups]
        self.members = _members(groups)
        self.params = [slot.param for slot in slots]
        self.has_run = self.is_marked = False
        self._eager: dict[Rule | None, list[Batch]] = {}
        written = [map(local, (slot.param, *slot.state.values())) for slot in slots]
        for slot, turn in zip(slots, turns(written), strict=True):
            slot.turn = turn

        self._outline = _outline(groups)
        self._descriptions = [_describe(param) for param in self.params]
        self._ordinary = all(map(is_ordinary, self.params))
        self._watch: Watch | None = None
        self._checked: list[bytes] | None = None  # the snapshot that last passed the checks
        if self._ordinary:
            state = [tensor for slot in slots for tensor in slot.state.values()]
            self._unmoved = torch_private.address_check(self.params + state)
            self._regular = torch_private.layout_check([p.detach() for p in self.params])
            self._unchanged = torch_private.layout_check(self.params)
            on_gpu = any(param.is_cuda for param in self.params)
            if backend == "triton" or (backend == "auto" and on_gpu):
                self._watch = Watch(state)

    def gradients(self, groups: list[Any]) -> Gradients | None:
        """This step's gradients, or None if the optimizer has changed and needs a new plan."""
        if _outline(groups) != self._outline:
            return None
        snapshot = None if self._watch is None else self._watch.snapshot(groups)
        if snapshot is not None and snapshot == self._checked:
            return Gradients(AttachedGradients(self.params), regular=True)
        gradients = self._checked_gradients(groups)
        if gradients is not None and gradients.regular:
            self._checked = snapshot
        return gradients

    def _checked_gradients(self, groups: list[Any]) -> Gradients | None:
        if not _identical(_members(groups), self.members):
            return None
        if any(param.grad is not None for param in self.idle):
            return None
        tensors = [param.grad for param in self.params]
        if self._ordinary and self._regular(*tensors) and self._unchanged(*self.params):
            return Gradients(tensors, regular=True) if self._unmoved() else None
        if list(map(_describe, self.params)) != self._descriptions:
            return None
        return None if self._ordinary and not self._unmoved() else self._dense(tensors)

    def traced_gradients(self) -> Gradients:
        """The same for Dynamo. The tests have run before its guards."""
        assert self.signature  # read so that it is guarded
        return self._dense([slot.param.grad for slot in self.slots])

    def _dense(self, tensors: list[Tensor | None]) -> Gradients:
        for index, grad in enumerate(tensors):
            if grad is None:
                continue
            slot = self.slots[index]
            if grad.layout != torch.strided:
                raise ValueError(
                    f"{slot.name} has a sparse gradient, whose shape is not static: "
                    "build its layer with sparse=False"
                )
            if grad.shape != slot.param.shape or grad.device != slot.param.device:
                raise ValueError(f"the gradient of {slot.name} has another shape or device")
        return Gradients(tensors, False)

    def batches(self, rule: Rule | None = None) -> list[Batch]:
        if torch.compiler.is_dynamo_compiling():
            return getattr(self, compiled_name(rule))
        if torch_private.is_intercepted():
            return traced_batches(self.slots, rule)
        if rule not in self._eager:
            self._eager[rule] = eager_batches(self.slots, rule, self.backend)
        return self._eager[rule]

    def prepare_to_compile(self, rule: Rule | None) -> None:
        """Keeps what traced code needs in an attribute: Dynamo would miss a new entry in a dict."""
        if not hasattr(self, name := compiled_name(rule)):
            setattr(self, name, self._for_compiler(rule))
            self.signature = _signature(self.slots)

    def _for_compiler(self, rule: Rule | None) -> Any:
        return compiled_batches(self.slots, rule)

    def sum_of_squares(self, gradients: Gradients, multiplier: Tensor | None) -> Tensor | None:
        sums = [
            batch.runner.sum_of_squares(share(gradients, batch.indices), multiplier)
            for batch in self.batches()
        ]
        return total([term for term in sums if term is not None])

    def apply(self, gradients: Gradients, control: Control, rule: Rule | None = None) -> None:
        """Take a step with each slot's own rule, or apply `rule` without counting a step."""
        for batch in self.batches(rule):
            batch.runner.run(share(gradients, batch.indices), control)

    def on_any_rank(self, flag: Tensor) -> Tensor:
        """Whether the flag is set on any of the ranks that share the parameters."""
        return flag

    def paths(self) -> list[Path]:
        return [choose(slot, None, self.backend)[1] for slot in self.slots]


def compiled_name(rule: Rule | None) -> str:
    return "_compiled" if rule is None else f"_compiled_{rule.__name__}"


def _signature(slots: list[Slot]) -> str:
    """Equal for plans that one graph can serve. Dynamo does not guard generated functions."""
    mirrors = {mirror: n for n, mirror in enumerate(dict.fromkeys(slot.mirror for slot in slots))}
    settings = [(mirror.constants, mirror.positions) for mirror in mirrors]
    parts = [
        (id(s.rule), mirrors[s.mirror], s.turn, list(s.state), placement_of(s.param)) for s in slots
    ]
    return hashlib.sha256(repr((settings, parts)).encode()).hexdigest()


def _outline(groups: list[Any]) -> list[tuple[int, int, int]]:
    return [(id(group), group.version, len(group["params"])) for group in groups]


def _members(groups: list[Any]) -> list[Tensor]:
    return list(chain.from_iterable(group["params"] for group in groups))


def _identical(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def _describe(param: Tensor) -> tuple[Any, ...]:
    return type(param), param.dtype, param.device, param.shape, param.stride()
