"""The base of the optimizers that hook a model, to gather statistics of its layers for a rule."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from static_optim.authoring import (
    Group,
    Hyperparameters,
    Optimizer,
    Options,
    ParamsT,
    State,
    Tensors,
    Unpack,
    Update,
)
from static_optim.backends.dtensor.layout import is_dtensor
from static_optim.curvature import statistics
from static_optim.curvature.hooks import remove_all
from static_optim.curvature.layers import Layer, LayerReport, LayerView, find_layers
from static_optim.curvature.recorder import without_autocast
from static_optim.curvature.replicas import Replicas
from static_optim.program.slots import Control, Gradients, Slot
from static_optim.program.tracing import trace
from static_optim.rules.primitives import across_parameters
from static_optim.runtime.dispatch import product_on
from static_optim.runtime.groups import ParamGroup
from static_optim.runtime.members import Member
from static_optim.runtime.plan import Plan
from static_optim.runtime.storage import complete

LARGE_SHARE = 0.3  # of the weights, left to plain SGD
TAKE_STATISTICS = "take_statistics"
_SLOW_EIGH = (
    'solver="eigh" is very slow on XLA, and without specialize=True it runs at every step. '
    'The default, solver="tracking", takes only matrix products.'
)


class ModelOptimizer(Optimizer):
    """Serves those of its groups whose algorithm is a `LayerOptimizer`.

    Attributes:
        grad_scaler: The `torch.amp.GradScaler`, since hooks see scaled gradients. `scaler.step`
            sets it, unless a wrapper hides the optimizer from the scaler.
    """

    grad_scaler: "torch.amp.GradScaler | None" = None

    def _start(self) -> None:
        super()._start()
        self._statistics = statistics.Statistics()
        self._fed: list[tuple[Slot, Any]] = []  # the current plan's weights, with their recorders

    def _watched(self) -> set[Tensor]:
        groups = [g for g in self.param_groups if issubclass(self._algorithm_of(g), LayerOptimizer)]
        return {param for group in groups for param in group["params"]}

    def _hook(self, model: nn.Module, process_group: "dist.ProcessGroup | None") -> None:
        owned, gathered = self._watched(), self._statistics
        found = find_layers(model, {param for param in owned if param.requires_grad})
        if not any(isinstance(layer, Layer) and layer.weight in owned for layer in found.values()):
            raise ValueError(
                f"{type(self).__name__} found no Linear or Conv2d layer in {type(model).__name__} "
                "whose weight is among its parameters. Attach the model that they belong to, "
                "or use another optimizer"
            )
        if process_group is None and isinstance(model, DistributedDataParallel):
            process_group = model.process_group
        before = gathered.found, gathered.replicas
        gathered.found, gathered.replicas = found, Replicas(process_group)
        try:
            self.preinitialize()
        except ValueError:
            gathered.found, gathered.replicas = before
            self.preinitialize()
            raise
        if not before[0]:
            self._warn_of_plain_weights(model, owned)

    def _warn_of_plain_weights(self, model: nn.Module, owned: set[Tensor]) -> None:
        trained = {n: p for n, p in model.named_parameters() if p.requires_grad and p in owned}
        plain = {
            name: p.numel() for name, p in trained.items() if p not in self._statistics.layer_of
        }
        share = sum(plain.values()) / max(1, sum(param.numel() for param in trained.values()))
        if share > LARGE_SHARE:
            names = sorted(plain, key=plain.__getitem__, reverse=True)
            warnings.warn(
                f"{type(self).__name__} gives {share:.0%} of the weights plain SGD, at a rate that "
                f"may barely move them: {', '.join(names[:5])}"
                + (f" and {len(names) - 5} more" if len(names) > 5 else "")
                + ". layers() says why. Hybrid can give them another algorithm.",
                stacklevel=4,
            )

    def detach(self) -> None:
        """Remove the hooks from the model. The factors are kept for the next `attach`."""
        self._statistics.found = {}
        self.preinitialize()

    def layers(self) -> list[LayerReport]:
        """For each module that has parameters: whether it is preconditioned, and how or why not."""
        self._require_model()
        self._gather()
        return [self._statistics.report(*pair) for pair in self._statistics.found.items()]

    def _require_model(self) -> None:
        if not self._statistics.found and self._watched():
            name = type(self).__name__
            raise RuntimeError(f"{name} has no model: call attach(model) before the forward pass")

    # Following the parameters

    def preinitialize(self) -> None:
        if self._fed or self._statistics.found:
            self._plans.clear()  # `_fed` serves one plan
        self._fed.clear()
        super().preinitialize()
        self._statistics.connect(self._token)

    def _admit(self, groups: Iterable[tuple[int, ParamGroup]]) -> None:
        super()._admit(groups)
        if self._statistics.hooks is not None:
            self._statistics.hooks.reconnect_later()

    def _follow_parameters(self, moves: bool) -> tuple[list[Member], list[Tensor]]:
        self._watched_groups(strict=False)
        self._statistics.index()
        return super()._follow_parameters(moves)

    def _state_of(self, param: Tensor, group: Group) -> dict[str, State]:
        algorithm, layer = self._algorithm_of(group), self._statistics.layer_of.get(param)
        if layer is None or not issubclass(algorithm, LayerOptimizer):
            return super()._state_of(param, group)
        view = layer.view(param)
        if not view.is_bias and param.numel() != view.groups * view.outputs * view.inputs:
            raise ValueError(
                f"the weight of layer {layer.name!r} is sharded or resized, and the factors need "
                "whole layers on every rank: use DistributedDataParallel"
            )
        declared = self._declared(param, group) | algorithm.declare_layer(view, group)
        return complete(declared, param, self.options)

    def _complete(self, slot: Slot) -> None:
        if not issubclass(slot.algorithm, LayerOptimizer):
            return
        gathered, param = self._statistics, slot.param
        layer = gathered.layer_of.get(param)
        if layer is not None and param is layer.weight:
            if param.device.type == "xla" and slot.settings.constants.get("solver") == "eigh":
                warnings.warn(_SLOW_EIGH, stacklevel=1)
            gathered.feed(layer, slot, self._clock, product_on(param.device, self.options.backend))
            self._fed.append((slot, gathered.recorders[layer]))
        elif layer is not None:
            has_factors = "input_factor" in self._state.get(layer.weight, ())
            layer = layer if has_factors and layer.weight.requires_grad else None
        facts = {"layer": layer and layer.view(param), "replicas": gathered.replicas.count(param)}
        slot.task = slot.task._replace(facts=(*slot.task.facts, *facts.items()))
        slot.layer = layer.name if layer else ""
        if layer is not None and across_parameters not in trace(slot).primitives:
            rule = _after_preconditioning(slot.algorithm.preconditioned, slot.task.rule)
            slot.task = slot.task._replace(rule=rule)

    def _follow_model(self, is_traced: bool) -> None:
        """Called by the hooks, which run before the step that would notice a moved model."""
        if self._statistics.hooks is not None and self._statistics.hooks.are_left_behind():
            self._plans.clear()
            self._gather()
        for recorder in self._statistics.recorders.values() if is_traced else ():
            recorder.hold_placeholders()

    def _warn_of_substituted_weight(self) -> None:
        warnings.warn(
            f"{type(self).__name__} gathers no statistics under torch.func or nn.DataParallel, "
            "which substitute the weights: call the model itself, then backward()",
            stacklevel=1,
        )

    # The step

    def _gather(self) -> tuple[Plan, Gradients]:
        gathered = super()._gather()
        for _, recorder in self._fed:
            recorder.keep_in_place()
        return gathered

    def _meet_scaler(self, scaler: "torch.amp.GradScaler") -> None:
        self.grad_scaler = scaler

    def _will_compile(self, job: str) -> None:
        self._require_model()
        super()._will_compile(job)
        super()._will_compile(TAKE_STATISTICS)
        self._gather()
        self._statistics.warn_if_missing(self._clock, type(self).__name__)

    def _update(self, plan: Plan, gradients: Gradients, control: Control) -> None:
        if not is_dynamo_compiling():
            self._require_model()
            self._statistics.warn_if_missing(self._clock, type(self).__name__)
        if len(self._fed) == 0:
            plan.apply(gradients, control)
            return
        unscale = control.unscale
        if unscale is None and self.grad_scaler is not None and self.grad_scaler.is_enabled():
            unscale = 1 / self.grad_scaler.scale(self.grad_norm.new_ones(()))
        with without_autocast(self.global_step.device):
            statistics.hand_over(self._fed, self._statistics.replicas, self._clock, unscale)
            # That rule reads no gradient. A layer that is idle here may be used on another rank.
            plan.apply(Gradients(plan.params, True), control, TAKE_STATISTICS)
            statistics.clear(self._fed, self._clock)
            plan.apply(gradients, control)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        statistics.clear(self._fed, self._clock)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._watched_groups(strict=False)
        self._statistics.index()
        super().load_state_dict(state_dict)
        for recorder in self._statistics.recorders.values():
            recorder.clear()

    def __getstate__(self) -> dict[str, Any]:
        gathered = self._statistics
        return super().__getstate__() | {
            "_found": gathered.found,
            "_replicas": gathered.replicas,
            "handles": [] if gathered.hooks is None else gathered.hooks.handles,
            "grad_scaler": self.grad_scaler,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        remove_all(state.pop("handles", []))  # of the idle hooks that were copied with the layers
        found, replicas = state.pop("_found", None), state.pop("_replicas", None)
        super().__setstate__(state)
        if found:
            self._statistics.found, self._statistics.replicas = found, replicas
            self.preinitialize()


class LayerOptimizer(ModelOptimizer):
    """An algorithm whose rule reads the statistics of each Linear and Conv2d layer.

    Its rule finds a `LayerView`, or None, in `hp["layer"]`.
    """

    def __init__(
        self, model: nn.Module | ParamsT, defaults: dict[str, Any], **options: Unpack[Options]
    ) -> None:
        defaults = dict(defaults)
        self.grad_scaler = defaults.pop("grad_scaler", None)
        params = model.named_parameters() if isinstance(model, nn.Module) else model
        super().__init__(params, defaults, **options)
        if isinstance(model, nn.Module):
            self.attach(model)

    @staticmethod
    def declare_layer(layer: LayerView, group: Group) -> dict[str, State]:
        """The state of a layer's weight or bias, beyond what `declare` gives every parameter."""
        raise NotImplementedError

    @staticmethod
    def preconditioned(grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        """What takes the place of the gradient, and the state that changes."""
        raise NotImplementedError

    @staticmethod
    def check_param(param: Tensor, group: Group) -> None:
        if is_dtensor(param):
            raise ValueError(
                "it is a DTensor, and the factors need whole layers on every rank. "
                "Use DistributedDataParallel, or Muon or Hybrid for a sharded model"
            )

    def attach(self, model: nn.Module, process_group: "dist.ProcessGroup | None" = None) -> None:
        """Hook the model's Linear and Conv2d layers and create their factors.

        Statistics are averaged over `process_group`: by default that of a DistributedDataParallel
        model, or else every rank.
        """
        if not isinstance(model, nn.Module):
            raise TypeError(f"attach needs a torch.nn.Module, got {type(model).__name__}")
        self._hook(model, process_group)


@functools.cache
def _after_preconditioning(preconditioned: Any, rule: Any) -> Any:
    """A subclass's rule that does not precondition by itself gets the preconditioned gradient."""

    def composed(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        update, changed = preconditioned(grad, state, hp)
        param, more = rule(param, update, state | changed, hp)
        return param, changed | more

    return composed
