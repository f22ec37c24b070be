"""Taking the average of the weights from a checkpoint, since a wafer cannot swap it in."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from static_optim import Optimizer
from static_optim.authoring import AveragingOptimizer
from static_optim.runtime import averaging, swapping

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
        group, kept = groups[int(index)], (names[0], names[1]) if names else None
        algorithm = Optimizer if kept or not group["train_mode"] else _named(group["saved_by"])
        weights[name] = averaging.average_of(algorithm, weight, state, group, kept)
    return weights


def _named(name: str) -> type[AveragingOptimizer]:
    for algorithm in _subclasses(AveragingOptimizer):
        if algorithm.checkpoint_name() == name:
            return algorithm
    raise ValueError(f"import {name}, which knows how to take this average")


def _subclasses(base: type[AveragingOptimizer]) -> Iterator[type[AveragingOptimizer]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
