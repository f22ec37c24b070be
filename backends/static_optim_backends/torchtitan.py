"""Our optimizers in torchtitan's training loop, with its scheduler, clipping and checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import torch.distributed as dist
from torch import nn
from torchtitan.components.checkpointer.utils import canonical_fqn
from torchtitan.components.optim import Optim, OptimizersContainer

from static_optim import Hybrid, Optimizer
from static_optim.algorithms import exported
from static_optim.algorithms.routing import KINDS, STACKED_LINEARS
from static_optim.curvature.attachment import LayerOptimizer
from static_optim.pure.building import grouped

__all__ = ["with_optimizer"]


def with_optimizer(
    optim: Optim.Config, algorithm: str | type[Optimizer], groups: Any = (), **arguments: Any
) -> Optim.Config:
    """A copy of a recipe's `optim` config, with one of our optimizers for the whole model.

    Args:
        groups: As for `static_optim.functional`: each has globs of names as its `"params"`.
        arguments: The class's own.
    """
    chosen = exported().get(algorithm) if isinstance(algorithm, str) else algorithm
    if not (isinstance(chosen, type) and issubclass(chosen, Optimizer)):
        raise ValueError(f"algorithm must be a class or one of {[*exported()]}, got {algorithm!r}")
    if issubclass(chosen, LayerOptimizer):
        raise ValueError(f"{chosen.__name__} needs whole layers, and torchtitan shards them")
    if type(optim) not in (Optim.Config, _Optim.Config):
        raise TypeError(f"{type(optim).__qualname__} has a step of its own, which would be lost")
    if issubclass(chosen, Hybrid):  # torchtitan stacks the gate and up projections in one layer
        routing = arguments["routing"] = dict(arguments.get("routing") or {})
        routing.setdefault(STACKED_LINEARS, arguments.get("matrices", "muon"))
    own = _Container.Config(algorithm=chosen, groups=list(groups), arguments=arguments)
    return _Optim.Config(
        **{x.name: getattr(optim, x.name) for x in fields(optim)} | {"optimizer": own}
    )


class _Container(OptimizersContainer):
    """One optimizer for all of a rank's stages, where torchtitan's has one for each."""

    @dataclass(kw_only=True, slots=True)
    class Config(OptimizersContainer.Config):
        algorithm: Any = None
        groups: list[Any] = field(default_factory=list)
        arguments: dict[str, Any] = field(default_factory=dict)

    def __init__(
        self, config: Config, *, model_parts: list[nn.Module], enable_cuda_graph: bool = False
    ) -> None:
        if config.optimizers:
            raise ValueError("with_optimizer() takes the whole model, so list no other optimizers")
        named = (pair for part in model_parts for pair in part.named_parameters())
        names = {param: canonical_fqn(name) for name, param in named if param.requires_grad}
        groups = grouped(
            {name: param for param, name in names.items()}, config.groups, is_part=True
        )
        optimizer = config.algorithm([g for g in groups if g["params"]], **config.arguments)
        if isinstance(optimizer, Hybrid):
            optimizer.attach(model_parts)
        for group in optimizer.param_groups:
            group["param_names"] = [names[param] for param in group["params"]]
            # A rate stays a float, since writing one reaches a captured step.
            group["capturable"] = enable_cuda_graph
        self.optimizers, self.model_parts = [optimizer], model_parts
        self._post_init(list(names))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """torchtitan's own would keep only the keys of live groups, and so lose the counters."""
        own = self.optimizers[0].state_dict()
        for group in (group for group in own["param_groups"] if group["params"]):
            names = group["param_names"]
            for key in group.keys() - {"params", "param_names", "capturable", "stateless"}:
                group[key] = state_dict[f"param_groups.{names[0]}.{key}"]
            for index, name in zip(group["params"], names, strict=True):
                held = own["state"][index]
                own["state"][index] = {key: state_dict[f"state.{name}.{key}"] for key in held}
        self.optimizers[0].load_state_dict(own)


class _Optim(Optim):
    """Tells the optimizer which ranks hold the other stages, and checks globs against them all."""

    @dataclass(kw_only=True, slots=True)
    class Config(Optim.Config):
        pass

    def __init__(self, config: Config, **others: Any) -> None:
        super().__init__(config, **others)
        (optimizer,) = self.optimizers.optimizers
        names = [name for group in optimizer.param_groups for name in group["param_names"]]
        if (stages := self.parallelism_context.get_optional_mesh("pp")) is not None:
            optimizer.span_ranks(stages.get_group())
            found: list[Any] = [None] * stages.size()
            dist.all_gather_object(found, names, stages.get_group())
            names = [name for own in found for name in own]
        # One stage may lack a match, so only now can a misspelt glob be told.
        routed = config.optimizer.arguments.get("routing", {}).keys() - {*KINDS, STACKED_LINEARS}
        grouped(dict.fromkeys(names), [*config.optimizer.groups, {"params": routed}])  # type: ignore[arg-type]
