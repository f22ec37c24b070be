"""The bases of the optimizers that hook a model, to gather statistics of its layers for a rule."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from static_optim.authoring import Group, Optimizer, Options, ParamsT, Unpack
from static_optim.backends.dtensor.layout import is_dtensor
from static_optim.curvature.extension import Curvature, LayerAlgorithm
from static_optim.curvature.hooks import remove_all
from static_optim.curvature.layers import LayerReport
from static_optim.runtime.plugins import Plugins


class ModelOptimizer(Optimizer):
    """Gathers statistics for those of its groups whose algorithm is a `LayerOptimizer`.

    Attributes:
        grad_scaler: The `torch.amp.GradScaler`, since hooks see scaled gradients. `scaler.step`
            sets it, unless a wrapper hides the optimizer from the scaler.
    """

    def _plug_in(self, plugins: Plugins) -> None:
        super()._plug_in(plugins)
        self._curvature = Curvature(self)
        plugins.extensions.append(self._curvature)

    @property
    def grad_scaler(self) -> "torch.amp.GradScaler | None":
        return self._curvature.scaler

    @grad_scaler.setter
    def grad_scaler(self, scaler: "torch.amp.GradScaler | None") -> None:
        self._curvature.scaler = scaler

    def detach(self) -> None:
        """Remove the hooks from the model. The factors are kept for the next `attach`."""
        self._curvature.detach()

    def layers(self) -> list[LayerReport]:
        """For each module that has parameters: whether it is preconditioned, and how or why not."""
        return self._curvature.reports()

    def __getstate__(self) -> dict[str, Any]:
        gathered = self._curvature.statistics
        return super().__getstate__() | {
            "_found": gathered.found,
            "_replicas": gathered.replicas,
            "handles": [] if gathered.hooks is None else gathered.hooks.handles,
            "grad_scaler": self.grad_scaler,
            "_gradient_scale": self._curvature.gradient_scale,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        remove_all(state.pop("handles", []))  # of the idle hooks that were copied with the layers
        found, replicas = state.pop("_found", None), state.pop("_replicas", None)
        scaler, scale = state.pop("grad_scaler", None), state.pop("_gradient_scale", None)
        super().__setstate__(state)
        self._curvature.gradient_scale = scale or self._curvature.gradient_scale
        self.grad_scaler = scaler or self.grad_scaler
        if found:
            self._curvature.watch(found, replicas)


class LayerOptimizer(ModelOptimizer, LayerAlgorithm):
    """An algorithm whose rule reads the statistics of each Linear and Conv2d layer.

    Its rule finds a `LayerView`, or None, in `hp["layer"]`.
    """

    def __init__(
        self, model: nn.Module | ParamsT, defaults: dict[str, Any], **options: Unpack[Options]
    ) -> None:
        defaults = dict(defaults)
        scaler = defaults.pop("grad_scaler", None)
        params = model.named_parameters() if isinstance(model, nn.Module) else model
        super().__init__(params, defaults, **options)
        self.grad_scaler = scaler
        if isinstance(model, nn.Module):
            self.attach(model)

    @staticmethod
    def check_param(param: Tensor, group: Group) -> None:
        if is_dtensor(param):
            raise ValueError(
                "it is a DTensor, and the factors need whole layers on every rank. "
                "Use DistributedDataParallel, or Muon or Hybrid for a sharded model"
            )

    def attach(
        self,
        model: nn.Module,
        process_group: "dist.ProcessGroup | None" = None,
        *,
        gradient_scale: float = 1.0,
    ) -> None:
        """Hook the model's Linear and Conv2d layers and create their factors.

        Statistics are averaged over `process_group`: by default that of a DistributedDataParallel
        model, or else every rank. `gradient_scale` is the factor by which other code multiplies the
        gradients after the backward pass, as a pipeline does by one over its micro-batches.
        """
        if not isinstance(model, nn.Module):
            raise TypeError(f"attach needs a torch.nn.Module, got {type(model).__name__}")
        self._curvature.attach(model, process_group, gradient_scale)
