"""An update in pieces, and the masks that any group may ask to have put on it."""

from typing import Any, NamedTuple

from torch import Tensor

from static_optim.rules.primitives import primitive, signs

Tensors = dict[str, Tensor]
Update = tuple[Tensor, Tensors]  # the new parameter, and the state that changes


class Direction(NamedTuple):
    """An update in pieces that a wrapper can change: `p = p (1 - decay) - rate tensor`.

    >>> import torch, static_optim.authoring as authoring
    >>> authoring.Direction(torch.ones(1), rate=0.25, state={}).applied_to(torch.ones(1))
    (tensor([0.7500]), {})
    """

    tensor: Tensor
    rate: Tensor | float
    state: Tensors  # what changes
    decay: Tensor | None = None

    def applied_to(self, param: Tensor) -> Update:
        kept = param if self.decay is None else param * (1 - self.decay)
        return kept - self.rate * self.tensor, self.state


_LARGEST_GAIN = 1000  # or the few rows of a table that have gradients would take huge steps

# As primitives, the masks show in a program. So one that a rule leaves out can be refused.


@primitive
def cautious(direction: Direction, param: Tensor, grad: Tensor) -> Direction:
    """Move only the weights whose gradient agrees, and those further (arXiv 2411.16085)."""
    agrees = (direction.tensor * signs(grad) > 0).to(grad.dtype)
    share = agrees.mean().clamp(min=1 / _LARGEST_GAIN)
    return Direction(direction.tensor * agrees, direction.rate / share, *direction[2:])


@primitive
def cautious_decay(direction: Direction, param: Tensor, grad: Tensor) -> Direction:
    """Decay only the weights that the update is moving towards 0 anyway (arXiv 2510.12402)."""
    if direction.decay is None:
        raise ValueError("cautious_decay needs an algorithm whose direction has a decoupled decay")
    shrinking = (direction.tensor * param >= 0).to(param.dtype)
    return Direction(*direction[:3], direction.decay * shrinking)


MASKS: dict[str, Any] = {"cautious": cautious, "cautious_decay": cautious_decay}
MASKED = "<masks>"  # where `hp` has the names of those that the group asks for


def masked(direction: Direction, param: Tensor, grad: Tensor, names: tuple[str, ...]) -> Direction:
    if "cautious_decay" in names and direction.decay is not None:
        direction = cautious_decay(direction, param, grad)
    return cautious(direction, param, grad) if "cautious" in names else direction
