"""NorMuon (Li et al., arXiv 2510.05491)."""

from torch import Tensor

from static_optim.algorithms import muon
from static_optim.algorithms.matrix_views import Stacked
from static_optim.authoring import *


class NorMuon(muon.Muon):
    """Muon that evens out the steps of a matrix's rows. With O for Muon's orthogonalised matrix:

        v = beta2 v + (1 - beta2) (the mean of O^2 over each row)
        U = O / (sqrt(v) + 1e-8), scaled to the norm of O

    It has Muon's arguments. Set `transposed` for a weight that is stored as `(in, out)`, whose
    neurons are its columns.

    >>> import torch, static_optim
    >>> weight = torch.ones(1, 2, requires_grad=True)
    >>> optimizer = static_optim.NorMuon([weight], lr=0.1)
    >>> weight.sum().backward(); optimizer.step()
    >>> weight.data
    tensor([[0.9408, 0.9408]])
    """

    ranges = muon.Muon.ranges | {"beta2": DECAY_RATE}
    width_exponent = staticmethod(muon.Muon.width_exponent)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: muon.Coefficients = muon.NEWTON_SCHULZ,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        beta2: float = 0.95,
        stacked: Stacked = None,
        heads: int = 1,
        row_blocks: tuple[int, ...] | None = None,
        transposed: bool = False,
        ns_float32: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super(muon.Muon, self).__init__(params, arguments(locals()), **options)

    @staticmethod
    def check_param(param: Tensor, group: Group) -> None:
        muon.Muon.check_param(param, group)
        is_split = group["heads"] != 1 or group.get("row_blocks") is not None
        if group["transposed"] and (is_split or (param.ndim > 2 and not group["stacked"])):
            raise ValueError("transposed is for whole matrices, with neither heads nor row_blocks")

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        along = _dimensions(param, group)[1]
        shape = tuple(1 if dim in along else size for dim, size in enumerate(param.shape))
        return {"momentum_buffer": MOMENT, "row_var": State(shape=shape)}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        update, new = muon.orthogonal_momentum(grad, state, hp)
        across, along = _dimensions(param, hp)
        before = update.square().mean(along, keepdim=True)
        new["row_var"] = moving_average(state["row_var"], before, hp["beta2"])
        scale = 1 / (new["row_var"].sqrt() + 1e-8)
        # The norms of both O and U follow from the rows' means, with no other pass over either.
        scale = scale * _gain(before, before * scale * scale, across, hp)
        return muon.adjusted(update * scale, new, hp)


def _dimensions(param: Tensor, hp: Group) -> tuple[int, list[int]]:
    """The one that counts the neurons, and those that run along each."""
    rows = muon.row_dimension(param, hp)
    columns = [param.ndim - 1] if hp["stacked"] else list(range(1, param.ndim))
    return (columns[0], [rows]) if hp["transposed"] else (rows, columns)


def _gain(before: Tensor, after: Tensor, dim: int, hp: Hyperparameters) -> Tensor:
    """For each row, the factor that restores the norm of its matrix, head or block."""

    def ratio(old: Tensor, new: Tensor, dim: int) -> Tensor:
        return (old.sum(dim, keepdim=True) / new.sum(dim, keepdim=True).clamp(min=1e-30)).sqrt()

    if hp["heads"] > 1:
        old, new = [each.unflatten(dim, (hp["heads"], -1)) for each in (before, after)]
        return ratio(old, new, dim + 1).expand(old.shape).reshape(before.shape)
    if hp.get("row_blocks") is None:
        return ratio(before, after, dim)
    numbers = [before.new_full((), index) for index in range(len(hp["row_blocks"]))]
    masks = [muon.by_block(numbers, before, hp) == number for number in numbers]
    gains = [ratio(before * mask, after * mask, dim) for mask in masks]
    return muon.by_block(gains, before, hp)
