"""Everything about a step that is the same from one step to the next."""

from collections.abc import Callable
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor

from static_optim import torch_private
from static_optim.distributed.layout import is_dtensor
from static_optim.engine.dispatch import (
    Batch,
    Path,
    choose,
    eager_batches,
    is_ordinary,
    traced_batches,
)
from static_optim.engine.listwise import compiled_batches
from static_optim.engine.plain import total
from static_optim.engine.slots import Control, Gradients, Rule, Slot, share
from static_optim.engine.snapshot import AttachedGradients, Watch
from static_optim.groups import ParamGroup
from static_optim.options import Backend


class Plan:
    """The slots, the runners that serve them, and cheap tests that both are still right."""

    def __init__(
        self, groups: list[ParamGroup], slots: list[Slot], frozen: list[Tensor], backend: Backend
    ) -> None:
        self.slots, self.frozen, self.backend = slots, frozen, backend
        self.groups = list(groups)
        self.twins = [group.twin for group in groups]
        self.mirrors = [next(iter(group.mirrors.values())) for group in groups]
        self.members = [param for group in groups for param in group["params"]]
        self.params = [slot.param for slot in slots]
        self._eager: dict[Rule | None, list[Batch]] = {}

        self._token = torch_private.register(self)
        self._fingerprint = _fingerprint(groups, slots)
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

    def still_serves(self, groups: list[ParamGroup], slots: list[Slot]) -> bool:
        """Whether a new plan would be this one again. Keeping it keeps what was compiled for it."""
        return _fingerprint(groups, slots) == self._fingerprint and bool(self.gradients(groups))

    def gradients(self, groups: list[Any]) -> Gradients | None:
        """This step's gradients, or None if the optimizer has changed and needs a new plan."""
        if not _identical(groups, self.groups):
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
        if any(param.grad is not None for param in self.frozen):
            return None
        tensors = [param.grad for param in self.params]
        if self._ordinary and self._regular(*tensors) and self._unchanged(*self.params):
            return Gradients(tensors, regular=True) if self._unmoved() else None
        if list(map(_describe, self.params)) != self._descriptions:
            return None
        return None if self._ordinary and not self._unmoved() else self._dense(tensors)

    def traced_gradients(self) -> Gradients:
        """The same for Dynamo, whose guards on what is read here stand in for the tests."""
        listed = [param for twin in self.twins for param in twin["params"]]
        for param, member in zip(listed, self.members):  # noqa: B905 (old Dynamo refuses)
            assert param is member
        for param in self.frozen:
            assert param.grad is None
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
            return getattr(self, torch_private.call_while_tracing(self._token, "_compiled", rule))
        if torch_private.is_intercepted():
            return traced_batches(self.slots, rule)
        if rule not in self._eager:
            self._eager[rule] = eager_batches(self.slots, rule, self.backend)
        return self._eager[rule]

    def _compiled(self, rule: Rule | None) -> str:
        return self._attribute(f"_batches_{id(rule)}", lambda: compiled_batches(self.slots, rule))

    def _attribute(self, name: str, build: Callable[[], Any]) -> str:
        """Keeps a value for traced code under `name`: Dynamo would miss a new entry in a dict."""
        if not hasattr(self, name):
            setattr(self, name, build())
        return name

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


def make_plan(
    groups: list[ParamGroup], slots: list[Slot], frozen: list[Tensor], backend: Backend
) -> Plan:
    if not any(is_dtensor(slot.param) for slot in slots):
        return Plan(groups, slots, frozen, backend)
    from static_optim.distributed.plan import ShardedPlan

    return ShardedPlan(groups, slots, frozen, backend)


def _members(groups: list[dict[str, Any]]) -> list[Tensor]:
    return list(chain.from_iterable(group["params"] for group in groups))


def _identical(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def _describe(param: Tensor) -> tuple[Any, ...]:
    return type(param), param.dtype, param.device, param.shape, param.stride()


def _fingerprint(groups: list[ParamGroup], slots: list[Slot]) -> list[Any]:
    mirrors = [mirror for group in groups for mirror in group.mirrors.values()]
    return [(id(m), repr((m.constants, m.positions))) for m in mirrors] + [
        (slot.name, id(slot.param), [(key, id(tensor)) for key, tensor in slot.state.items()])
        for slot in slots
    ]
