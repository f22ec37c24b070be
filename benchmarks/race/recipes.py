"""The contenders. Only the learning rate of each is tuned, starting from the one given here."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

import static_optim
from static_optim import Hybrid

WARMUP, DECAY, BETAS, CLIP = 50, 0.1, (0.9, 0.95), 1.0


class Recipe(NamedTuple):
    rate: float
    build: Callable[[nn.Module, float, int], list[Optimizer]]  # takes the rate and the steps
    is_scheduled: bool = True
    hooks_every: int = 0  # so many steps, the model runs uncompiled, to give it statistics


def groups(params: Any) -> list[dict[str, Any]]:
    """Gains get no weight decay."""
    params = list(params)
    matrices, gains = ([p for p in params if p.ndim == rank] for rank in (2, 1))
    return [dict(params=matrices), dict(params=gains, weight_decay=0.0)]


def alone(name: str, **settings: Any) -> Callable[..., list[Optimizer]]:
    algorithm, settings = (
        getattr(static_optim, name),
        dict(weight_decay=DECAY, max_grad_norm=CLIP) | settings,
    )
    return lambda model, rate, steps: [algorithm(groups(model.parameters()), rate, **settings)]


def hybrid(
    matrices: Any, embeddings: str = "adamw", **options: Any
) -> Callable[..., list[Optimizer]]:
    """With one rate for all its algorithms."""
    roles = dict(matrices=matrices, embeddings=embeddings, adamw=dict(betas=BETAS))
    return lambda model, rate, steps: [
        Hybrid(model, rate, DECAY, max_grad_norm=CLIP, **roles, **options)
    ]


def ademamix(model: nn.Module, rate: float, steps: int) -> list[Optimizer]:
    """The slow average is as long as suits a short run."""
    return alone("AdEMAMix", betas=(*BETAS, 0.999), t_alpha_beta3=steps)(model, rate, steps)


def soap_by_qr(model: nn.Module, rate: float, steps: int) -> list[Optimizer]:
    """pytorch-optimizer's, which refreshes its bases by QR every 10 steps, as the paper does."""
    hidden = {param: None for param in model.blocks.parameters() if param.ndim == 2}
    rest = groups(param for param in model.parameters() if param not in hidden)
    soap = importlib.import_module("pytorch_optimizer").SOAP(list(hidden), rate, weight_decay=DECAY)

    def clip(*_: Any) -> None:
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)

    soap.register_step_pre_hook(clip)
    return [soap, static_optim.AdamW(rest, rate, BETAS, weight_decay=DECAY)]


RECIPES = {
    "AdamW": Recipe(0.002, alone("AdamW", betas=BETAS)),
    "Muon": Recipe(0.012, hybrid("muon")),
    "Hybrid": Recipe(0.012, hybrid("muon", embeddings="sinkhorn")),
    "NorMuon": Recipe(0.012, hybrid("normuon")),
    "NorMuon+": Recipe(
        0.012, hybrid({"normuon": dict(ns_coefficients="polar_express")}, cautious_decay=True)
    ),
    "SOAP": Recipe(0.006, hybrid("soap")),
    "Hadron": Recipe(0.012, hybrid("hadron"), hooks_every=10),
    "AdEMAMix": Recipe(0.002, ademamix),
    "ScheduleFreeAdamW": Recipe(
        0.004, alone("ScheduleFreeAdamW", betas=BETAS, warmup_steps=WARMUP), is_scheduled=False
    ),
    "Prodigy": Recipe(1.0, alone("Prodigy", betas=BETAS, use_bias_correction=True)),
    "SophiaG": Recipe(0.0004, alone("SophiaG", bs=2**15, hessian_interval=10)),
    "Lion": Recipe(0.0004, alone("Lion", weight_decay=5 * DECAY)),
}
PEERS = {"SOAP-QR": Recipe(0.006, soap_by_qr)}
