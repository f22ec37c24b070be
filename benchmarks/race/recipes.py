"""The contenders. Each gets the same search over its four rates, from those that are given here."""

from typing import Any, NamedTuple

from torch import nn

from static_optim import Hybrid

WARMUP, DECAY, BETAS, CLIP = 50, 0.1, (0.9, 0.95), 1.0


class Rates(NamedTuple):
    matrices: float
    embedding: float = 0.3
    head: float = 0.004
    gains: float = 0.015

    def __str__(self) -> str:
        return ", ".join(f"{rate:g}" for rate in self)


class Recipe(NamedTuple):
    """An algorithm for the hidden matrices. AdamW has the embedding, the head and the gains."""

    matrices: Any
    start: Rates
    hooks_every: int = 0  # so many steps, the model runs uncompiled, to give it statistics

    def build(self, model: nn.Module, rates: Rates) -> Hybrid:
        roles = dict(matrices=self.matrices, embeddings="adamw", adamw=dict(betas=BETAS))
        optimizer = Hybrid(
            model, weight_decay=DECAY, rates=rates._asdict(), max_grad_norm=CLIP, **roles
        )
        for group in optimizer.param_groups:
            if group["rate_of"] == "embedding":  # at its rate, decay would empty it
                group["weight_decay"] = 0.0
        return optimizer


# Every rule's momentum is AdamW's 0.9, so that only the rates are tuned.
RECIPES = {
    "AdamW": Recipe("adamw", Rates(0.002)),
    "Muon": Recipe({"muon": dict(momentum=0.9)}, Rates(0.012)),
    "NorMuon": Recipe({"normuon": dict(momentum=0.9)}, Rates(0.012)),
    "SOAP": Recipe({"soap": dict(betas=BETAS)}, Rates(0.012)),
    "Hadron": Recipe({"hadron": dict(muon_momentum=0.9)}, Rates(0.012), hooks_every=10),
}
