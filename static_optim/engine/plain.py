"""The path that works everywhere: the rule as written, one parameter after another."""

import torch
from torch import Tensor

from static_optim.engine.slots import Control, Gradients, Slot
from static_optim.engine.update import advance, commit, stored
from static_optim.rules.algorithm import Rule
from static_optim.rules.precision import compute_dtype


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


def squared_norm(grad: Tensor, multiplier: Tensor | None) -> Tensor:
    grad = grad.to(compute_dtype(grad.dtype))
    if multiplier is not None:  # first, since the squares of scaled gradients can overflow
        grad = grad * multiplier.to(grad.device)
    return (grad * grad).sum()


def total(terms: list[Tensor]) -> Tensor | None:
    if len(terms) <= 1:
        return terms[0] if terms else None
    return torch.stack([term.to(terms[0].device) for term in terms]).sum()
