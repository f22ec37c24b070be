"""The path that works everywhere: the rule as written, one parameter after another."""

import torch
from torch import Tensor

from static_optim.engine.program import trace
from static_optim.engine.slots import Control, Gradients, Rule, Slot, Unsupported
from static_optim.engine.update import PARAM, advance, commit, stored, write
from static_optim.precision import compute_dtype
from static_optim.state import is_dense, same_order

# The temporaries of one slice stay in the CPU's cache.
SLICE = 2**17


class PlainRunner:
    """Applies `rule`, or each slot's own rule as a counted step if that is None."""

    def __init__(self, slots: list[Slot], rule: Rule | None) -> None:
        self.slots, self.rule = slots, rule

    def sum_of_squares(self, gradients: Gradients, multiplier: Tensor | None) -> Tensor | None:
        return total(
            [squared_norm(grad, multiplier) for grad in gradients.tensors if grad is not None]
        )

    def run(self, gradients: Gradients, control: Control) -> None:
        mirror, hp = None, {}
        for slot, grad in zip(self.slots, gradients.tensors):  # noqa: B905 (old Dynamo refuses)
            if grad is None:
                continue
            if slot.mirror is not mirror:
                mirror, hp = slot.mirror, slot.mirror.read()
            multiplier = None if control.multiplier is None else control.multiplier.to(grad.device)
            self.update(slot, grad, hp, Control(multiplier, control.skip, None))

    def update(self, slot: Slot, grad: Tensor, hp: dict, control: Control) -> None:
        commit(slot, self.advance(slot, stored(slot), grad, hp, control), control)

    def advance(self, slot: Slot, tensors: dict, grad: Tensor, hp: dict, control: Control) -> dict:
        rule = slot.rule if self.rule is None else self.rule
        return advance(rule, tensors, grad, hp, control.multiplier, counts=self.rule is None)


class SlicedRunner(PlainRunner):
    """Takes large CPU tensors a slice at a time, which is faster and bounds the scratch memory."""

    @staticmethod
    def accepts(slot: Slot, rule: Rule | None) -> bool:
        if not slot.param.is_cpu or slot.param.numel() <= SLICE or not is_dense(slot.param):
            return False
        try:
            program = trace(slot, rule or slot.rule, counts=rule is None)
        except Unsupported:
            return False
        return not program.sums and not program.sees_shapes

    def update(self, slot: Slot, grad: Tensor, hp: dict, control: Control) -> None:
        if not same_order(grad, slot.param):
            grad = torch.empty_like(slot.param, dtype=grad.dtype).copy_(grad)
        whole = stored(slot)
        sliced = {name: _slices(whole[name]) for name in (PARAM, *slot.elementwise)}
        for index, grad_slice in enumerate(_slices(grad)):
            tensors = whole | {name: slices[index] for name, slices in sliced.items()}
            new = self.advance(slot, tensors, grad_slice, hp, control)
            for name in sliced.keys() & new.keys():
                write(tensors[name], new.pop(name), control)
        commit(slot, new, control)  # the scalars, which every slice had to see unchanged


def squared_norm(grad: Tensor, multiplier: Tensor | None) -> Tensor:
    grad = grad.to(compute_dtype(grad.dtype))
    if multiplier is not None:  # first, since the squares of scaled gradients can overflow
        grad = grad * multiplier.to(grad.device)
    return (grad * grad).sum()


def total(terms: list[Tensor]) -> Tensor | None:
    if len(terms) <= 1:
        return terms[0] if terms else None
    return torch.stack([term.to(terms[0].device) for term in terms]).sum()


def _slices(dense: Tensor) -> tuple[Tensor, ...]:
    return dense.detach().as_strided((dense.numel(),), (1,)).split(SLICE)
