"""Taking the average of the weights from a checkpoint, since a wafer cannot swap it in."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from static_optim import Optimizer
from static_optim.authoring import AveragingOptimizer
from static_optim.program.update import widen
from static_optim.rules.state import PARAM, RESIDUALS, STEP
from static_optim.runtime import swapping

PLACES = "static_optim_averages"  # the checkpoint's key for what `places` gives


def places(optimizer: Optimizer, model: nn.Module) -> dict[str, str]:
    """For each weight that has an average: its index in the state, and what holds that average."""
    averages = swapping.averages_in(optimizer._engine)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    indices = {param: index for index, param in reversed(list(enumerate(params)))}
    computes = isinstance(optimizer, AveragingOptimizer)
    return {
        name: " ".join([str(indices[param]), *averages.get(param, ())])
        for name, param in model.named_parameters(remove_duplicate=False)
        if param in averages or (computes and param in indices and param.requires_grad)
    }


def averaged_weights(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """The model's state dict in a ModelZoo checkpoint, with averages in place of the weights."""
    if not (PLACES in checkpoint and "optimizer" in checkpoint):
        raise ValueError(
            "this checkpoint has no average of the weights: give the optimizer an ema, train with "
            "static-optim-cszoo or the callback AttachModel, and save the optimizer's state"
        )
    weights, saved = dict(checkpoint["model"]), checkpoint["optimizer"]
    groups = {index: group for group in saved["param_groups"] for index in group["params"]}
    for name, place in checkpoint[PLACES].items():
        index, *names = place.split()
        weight = weights[name].to("cpu")
        state = {key: value.to("cpu") for key, value in saved["state"][int(index)].items()}
        if state[names[1] if names else STEP] > 0:
            average = state[names[0]] if names else _computed(weight, state, groups[int(index)])
            weights[name] = average.to(weight.dtype)
    return weights


def _computed(weight: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> Tensor:
    """The average of an algorithm that keeps none, as `eval()` works it out."""
    known = {each.checkpoint_name(): each for each in _subclasses(AveragingOptimizer)}
    if (algorithm := known.get(group["saved_by"])) is None:
        raise ValueError(f"import {group['saved_by']}, which knows how to take this average")
    if not group.get("train_mode", True):
        return weight
    exact = widen({PARAM: weight, **{key: state[key] for key in RESIDUALS & state.keys()}}, ())
    target, share = algorithm.average(state, group)
    return exact[PARAM] + torch.as_tensor(share) * (target - exact[PARAM])


def _subclasses(base: type[AveragingOptimizer]) -> Iterator[type[AveragingOptimizer]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
