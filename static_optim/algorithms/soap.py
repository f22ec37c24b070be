"""SOAP (Vyas et al., arXiv 2409.11321)."""

import torch
from torch import Tensor

from static_optim.algorithms.matrix_views import Stacked, check_stacked, in_order, matrix_shape
from static_optim.authoring import *

SIDES = ("left", "right")


class SOAP(Optimizer):
    """AdamW in the eigenbases QL and QR of the averages L of `g g^T` and R of `g^T g`.

        m = b1 m + (1 - b1) g            v = b2 v + (1 - b2) (QL^T g QR)^2
        u = QL ((QL^T m QR) / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps)) QR^T
        p = p (1 - lr weight_decay) - lr u

    The paper refreshes the bases by QR. Here they are tracked by `sweeps` rounds of matrix
    products, every `precondition_frequency` steps. A side longer than `max_factor_size` is not
    rotated, and a vector gets AdamW. An entry of `v` that was still 0 has seen no gradient, so its
    entry of `QL^T m QR` holds only this step's, as it would in AdamW.
    `stacked` means what it does for `Muon`.

    >>> import torch, static_optim
    >>> weight = torch.ones(4, 8, requires_grad=True)
    >>> optimizer = static_optim.SOAP([weight])
    >>> weight.sum().backward(); optimizer.step()
    >>> optimizer.state[weight]["right_basis"].shape
    torch.Size([1, 8, 8])
    """

    ranges = {
        "lr": NON_NEGATIVE,
        "betas": (DECAY_RATE, DECAY_RATE),
        "shampoo_beta": FRACTION,
        "eps": NON_NEGATIVE,
        "weight_decay": NON_NEGATIVE,
    }
    width_exponent = 1.0

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        shampoo_beta: float = 0.95,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        precondition_frequency: int = 1,
        sweeps: int = 1,
        max_factor_size: int = 8192,
        *,
        stacked: Stacked = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, arguments(locals()), **options)

    @staticmethod
    def check_group(group: Group) -> None:
        for name in ("precondition_frequency", "sweeps", "max_factor_size"):
            check_count(name, group[name])
        check_stacked(group["stacked"])

    @staticmethod
    def check_param(param: Tensor, group: Group) -> None:
        check_stacked(group["stacked"], tuple(param.shape))

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        factors: dict[str, State] = {}
        sizes = matrix_shape(param.shape, group["stacked"]) if param.ndim > 1 else (0, 0)
        for side, size in zip(SIDES, sizes, strict=True):
            if param.numel() > 0 and 1 < size <= group["max_factor_size"]:
                shape = (param.numel() // (sizes[0] * sizes[1]), size, size)
                identity = torch.eye(size, dtype=torch.bool, device="cpu")
                factors[f"{side}_factor"] = State(shape=shape, divided=True)
                factors[f"{side}_basis"] = State(identity, shape, divided=True)
        # Rotated, the rounding errors of `m` would land where `v` is nearly 0.
        mean = State(holds="precise") if factors else MOMENT
        square = State(holds="second moment", aligned=not factors)  # it lies in the eigenbasis
        return {"exp_avg": mean, "exp_avg_sq": square, **factors}

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        (beta1, beta2), t, stacked = hp["betas"], hp["t"], hp["stacked"]
        left, right = state.get("left_basis"), state.get("right_basis")

        def matrices(tensor: Tensor) -> Tensor:
            return in_order(tensor, stacked).reshape(-1, *matrix_shape(param.shape, stacked))

        def rotated(tensor: Tensor, back: bool = False) -> Tensor:
            if left is None and right is None:
                return tensor
            result = rotate(matrices(tensor), left, right, back)
            return in_order(result.reshape(in_order(tensor, stacked).shape), stacked)

        mean = moving_average(state["exp_avg"], grad, beta1)
        turned_grad, turned_mean = rotated(grad), rotated(mean)
        if left is not None or right is not None:
            # Sparse gradients leave zeros in `v`, onto which the bases would turn old momentum.
            turned_mean = torch.where(
                state["exp_avg_sq"] == 0, (1 - beta1) * turned_grad, turned_mean
            )
        square = moving_average(state["exp_avg_sq"], turned_grad.square(), beta2)
        correction = (1 - beta2**t).sqrt()
        update = rotated(turned_mean / (square.sqrt() + hp["eps"] * correction), back=True)

        new = {"exp_avg": mean, "exp_avg_sq": square}
        for side in [side for side in SIDES if f"{side}_basis" in state]:
            new |= _upkeep(side, matrices(grad) if side == "left" else matrices(grad).mT, state, hp)
        return Direction(update, hp["lr"] * correction / (1 - beta1**t), new, decoupled_decay(hp))


def _upkeep(side: str, rows: Tensor, state: Tensors, hp: Hyperparameters) -> Tensors:
    sample, basis = matmul(rows, rows.mT, approximate=True), state[f"{side}_basis"]
    factor = moving_average(state[f"{side}_factor"], sample, hp["shampoo_beta"])
    period, count = hp["precondition_frequency"], hp["global_step"]
    tracked = every(period, count, lambda: track_eigenvectors(factor, basis, hp["sweeps"]), basis)
    return {f"{side}_factor": factor, f"{side}_basis": tracked}
