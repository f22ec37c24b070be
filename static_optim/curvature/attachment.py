"""The half of K-FAC that faces the model: which layers there are, their state and their hooks."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from static_optim.authoring import Group, Optimizer, Options, ParamsT, State, Unpack
from static_optim.curvature.clock import Clock
from static_optim.curvature.factors import SIDES, declare_factor, factors_in
from static_optim.curvature.geometry import Geometry
from static_optim.curvature.hooks import Hooks, remove_all
from static_optim.curvature.layers import Layer, LayerReport, find_layers
from static_optim.curvature.products import fast_product
from static_optim.curvature.recorder import Recorder
from static_optim.curvature.replicas import Replicas
from static_optim.distributed.layout import is_dtensor
from static_optim.linalg.products import matmul
from static_optim.runtime.allocation import complete
from static_optim.runtime.groups import ParamGroup
from static_optim.runtime.members import Member
from static_optim.runtime.plan import Plan

LARGE_SHARE = 0.3  # of the weights, left to plain SGD


@dataclass(eq=False)
class Block:
    """A preconditioned layer, as a step sees it. `weight` and `bias` index the plan's slots."""

    name: str
    geometry: Geometry
    weight: int
    bias: int | None
    recorder: Recorder


class AttachedOptimizer(Optimizer):
    """An optimizer that keeps two factors for each supported layer of a model, and feeds them."""

    def __init__(
        self, model: nn.Module | ParamsT, defaults: dict[str, Any], **options: Unpack[Options]
    ) -> None:
        self._found: dict[str, Layer | str] = {}
        self._replicas = Replicas()
        self._start_unhooked()
        params = model.named_parameters() if isinstance(model, nn.Module) else model
        super().__init__(params, defaults, **options)
        if isinstance(model, nn.Module):
            self.attach(model)

    def _start_unhooked(self) -> None:
        self._hooks: Hooks | None = None
        self._layer_of: dict[Tensor, Layer] = {}
        self._biases: set[Tensor] = set()
        self._recorders: dict[Layer, Recorder] = {}
        self._blocks: list[Block] = []
        self._clock = Clock(torch.zeros(1, device="cpu"))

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
        owned = {param for group in self.param_groups for param in group["params"]}
        found = find_layers(model, {param for param in owned if param.requires_grad})
        if not any(isinstance(layer, Layer) and layer.weight in owned for layer in found.values()):
            raise ValueError(
                f"{type(self).__name__} found no Linear or Conv2d layer in {type(model).__name__} "
                "whose weight is among its parameters. Attach the model that they belong to, "
                "or use another optimizer"
            )
        if process_group is None and isinstance(model, DistributedDataParallel):
            process_group = model.process_group

        optimizer: Any = self._unwrapped()
        before, optimizer._found = self._found, found
        try:
            self.preinitialize()
        except ValueError:
            optimizer._found = before
            self.preinitialize()
            raise
        optimizer._replicas = Replicas(process_group)
        if not before:
            self._warn_of_plain_weights(model)

    def _warn_of_plain_weights(self, model: nn.Module) -> None:
        covered = {param for layer in self._layers() for param in (layer.weight, layer.bias)}
        listed = {param for group in self._groups for param in group["params"]}
        trained = {n: p for n, p in model.named_parameters() if p.requires_grad and p in listed}
        plain = {name: p.numel() for name, p in trained.items() if p not in covered}
        share = sum(plain.values()) / max(1, sum(param.numel() for param in trained.values()))
        if share > LARGE_SHARE:
            names = sorted(plain, key=plain.__getitem__, reverse=True)
            warnings.warn(
                f"{type(self).__name__} gives {share:.0%} of the weights plain SGD, at a rate that "
                f"may barely move them: {', '.join(names[:5])}"
                + (f" and {len(names) - 5} more" if len(names) > 5 else "")
                + ". layers() says why. Give them a rate or an optimizer of their own.",
                stacklevel=3,
            )

    def detach(self) -> None:
        """Remove the hooks from the model. The factors are kept for the next `attach`."""
        self._found.clear()
        self.preinitialize()

    def layers(self) -> list[LayerReport]:
        """For each module that has parameters: whether it is preconditioned, and how or why not."""
        self._require_model()
        self._gather()
        return [self._report(name, layer) for name, layer in self._found.items()]

    def _report(self, name: str, layer: Layer | str) -> LayerReport:
        if isinstance(layer, str):
            return LayerReport(name, False, layer)
        if layer not in self._recorders or not layer.weight.requires_grad:
            why = "not in the optimizer" if layer.weight.requires_grad else "frozen"
            return LayerReport(name, False, f"its weight is {why}")
        if name != layer.name:
            return LayerReport(name, True, f"it shares the weight of {layer.name!r}")
        parts = [
            f"{side} factor of size {size}" + (", diagonal" if rows < size else "")
            for side, (_, rows, size) in zip(SIDES, self._recorders[layer].shapes, strict=False)
        ]
        return LayerReport(name, True, "; ".join(parts))

    def _require_model(self) -> None:
        if not self._found:
            name = type(self).__name__
            raise RuntimeError(f"{name} has no model: call attach(model) before the forward pass")

    # Following the parameters

    def preinitialize(self) -> None:
        if self._constructing:
            return
        self._plans.clear()  # the blocks serve one plan
        super().preinitialize()
        self._unwrapped()._connect(self._plans.current)  # type: ignore[attr-defined]

    def _admit(self, groups: Iterable[tuple[int, ParamGroup]]) -> None:
        super()._admit(groups)
        self._plans.clear()
        if self._hooks is not None:
            self._hooks.reconnect_later()

    def _connect(self, plan: Plan) -> None:
        self._plan, slots, layers = plan, plan.slots, self._layers()
        self._clock.follow(self.global_step)
        self._product = matmul if self.options.backend == "plain" else fast_product
        index_of = {slot.param: index for index, slot in enumerate(slots)}
        # Those of layers that are out of the groups for now go on gathering.
        recorders = {x: self._recorders[x] for x in layers if x in self._recorders}
        self._blocks = []
        for layer in layers:
            if (index := index_of.get(layer.weight)) is None:
                continue
            matrices = [factor.matrix for factor in factors_in(slots[index].state)]
            recorder = self._recorders.get(layer)  # kept if possible, with what it has staged
            if recorder is None or not recorder.fits(matrices):
                recorder = Recorder(matrices, self._clock, self._product)
            recorder.period = int(slots[index].mirror.constants["TCov"])
            recorders[layer] = recorder
            bias = None if layer.bias is None else index_of.get(layer.bias)
            self._blocks.append(Block(layer.name, layer.geometry, index, bias, recorder))
        self._recorders = recorders

        if self._hooks is not None and list(self._hooks.by_layer) != layers:
            self._hooks.remove()
            self._hooks = None
        self._hooks = self._hooks or Hooks(layers, self._token)
        self._hooks.connect(recorders)

    def _layers(self) -> list[Layer]:
        return list(dict.fromkeys(x for x in self._found.values() if isinstance(x, Layer)))

    def _follow_parameters(self, moves: bool) -> tuple[list[Member], list[Tensor]]:
        self._index_layers()
        return super()._follow_parameters(moves)

    def _index_layers(self) -> None:
        optimizer: Any = self._unwrapped()
        optimizer._layer_of = {layer.weight: layer for layer in self._layers()}
        optimizer._biases = {layer.bias for layer in self._layers() if layer.bias is not None}

    def _state_of(self, param: Tensor, group: Group) -> dict[str, State]:
        declared = self.declare(param, group)
        if param in self._layer_of:
            declared |= self._declare_weight(self._layer_of[param], group)
        elif param in self._biases:
            declared |= self._declare_bias()
        return complete(declared, param, self.options)

    def _declare_weight(self, layer: Layer, group: Group) -> dict[str, State]:
        geometry, limit = layer.geometry, int(group["max_factor_size"])
        if layer.weight.numel() != geometry.groups * geometry.outputs * geometry.inputs:
            raise ValueError(
                f"the weight of layer {layer.name!r} is sharded or resized, and the factors need "
                "whole layers on every rank: use DistributedDataParallel"
            )
        inputs = declare_factor("input", geometry.groups, geometry.inputs + layer.with_bias, limit)
        return inputs | declare_factor("output", geometry.groups, geometry.outputs, limit)

    def _declare_bias(self) -> dict[str, State]:
        return {}

    def _follow_model(self) -> None:
        """Called by the hooks, which run before the step that would notice a moved model."""
        if self._hooks is not None and self._hooks.are_left_behind():
            self._plans.clear()
            self._gather()

    def _warn_of_substituted_weight(self) -> None:
        warnings.warn(
            f"{type(self).__name__} gathers no statistics under torch.func or nn.DataParallel, "
            "which substitute the weights: call the model itself, then backward()",
            stacklevel=1,
        )

    # Staged statistics are dropped whenever gradients are

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._clear_statistics()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._index_layers()
        super().load_state_dict(state_dict)
        self.preinitialize()
        for block in self._blocks:
            block.recorder.clear()

    def _clear_statistics(self) -> None:
        for block in self._blocks:
            if self._clock.due(block.recorder.period) is not False:
                block.recorder.clear()

    def __getstate__(self) -> dict[str, Any]:
        handles = [] if self._hooks is None else self._hooks.handles
        own = {"_found": self._found, "_replicas": self._replicas, "handles": handles}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        remove_all(state.pop("handles"))  # of the idle hooks that were copied with the layers
        self._start_unhooked()
        super().__setstate__(state)
        self.preinitialize()
