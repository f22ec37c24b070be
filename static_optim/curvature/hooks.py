"""The forward hooks that connect a model's layers to their recorders."""

import weakref
from collections.abc import Iterable
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from static_optim.curvature.geometry import Dense, Geometry, geometry_of
from static_optim.curvature.layers import Layer
from static_optim.curvature.recorder import Recorder


class Listener(Protocol):
    """What hooks report to. Dynamo runs these methods on the host."""

    def follow_model(self, is_traced: bool) -> None: ...
    def warn_of_substituted_weight(self) -> None: ...


class Hook:
    """The hook of one module. It does nothing while it has no recorder."""

    def __init__(self, geometry: Geometry | None = None, listener: Listener | None = None) -> None:
        self.geometry, self.listener = geometry, listener
        self.recorder: Recorder | None = None
        self.weight_was: tuple[Any, ...] = ()

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor
    ) -> Tensor:
        if self.geometry is None or self.listener is None:
            return output
        if not (module.training and torch.is_grad_enabled()):
            return output
        weight = cast(Tensor, module.weight)
        if not isinstance(weight, nn.Parameter):
            if weight.requires_grad:
                self.listener.warn_of_substituted_weight()
            return output
        if is_dynamo_compiling() or self.weight_was != _describe(weight):
            self.listener.follow_model(is_dynamo_compiling())
        if self.recorder is None or not weight.requires_grad:
            return output
        inputs, mask = args[0] if args else next(iter(kwargs.values())), None
        if isinstance(self.geometry, Dense) and self.geometry.masked:
            inputs = args[0] if args else kwargs["input"]
            mask = args[1] if len(args) > 1 else kwargs["act_mask"]
        return self.recorder.tap(self.geometry, inputs, mask, output)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model must not feed this optimizer. A copy of the optimizer hooks it anew.
        return Hook, ()


class Hooks:
    """One optimizer's hooks. They leave the model when this object goes, at the latest."""

    def __init__(self, layers: Iterable[Layer], listener: Listener) -> None:
        self.by_layer: dict[Layer, list[Hook]] = {}
        self.handles: list[RemovableHandle] = []
        for layer in layers:
            self.by_layer[layer] = [Hook(geometry_of(m), listener) for m in layer.modules]
            for module, hook in zip(layer.modules, self.by_layer[layer], strict=True):
                # First in line, so that other hooks have not yet changed the output.
                handle = module.register_forward_hook(hook, with_kwargs=True, prepend=True)
                self.handles.append(handle)
        self.remove = weakref.finalize(self, remove_all, self.handles)

    def connect(self, recorders: dict[Layer, Recorder]) -> None:
        for layer, hooks in self.by_layer.items():
            for hook in hooks:
                hook.recorder, hook.weight_was = recorders.get(layer), _describe(layer.weight)

    def reconnect_later(self) -> None:
        for hooks in self.by_layer.values():
            for hook in hooks:
                hook.weight_was = ()

    def are_left_behind(self) -> bool:
        """Whether a layer has been moved, cast or unfrozen since `connect`."""
        return any(
            hooks[0].weight_was != _describe(layer.weight)
            for layer, hooks in self.by_layer.items()
            if isinstance(layer.weight, nn.Parameter)
        )


def remove_all(handles: Iterable[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


def _describe(weight: Tensor) -> tuple[Any, ...]:
    return weight.device, weight.dtype, weight.requires_grad
