"""The layers that an optimizer watches, and their statistics on the way from hooks to a rule."""

import warnings
from collections.abc import Callable

from torch import Tensor

from static_optim.backends import gathering
from static_optim.curvature.hooks import Hooks, Listener
from static_optim.curvature.layers import SIDES, Layer, LayerReport
from static_optim.curvature.recorder import Recorder, Sums
from static_optim.curvature.replicas import Replicas
from static_optim.program.clock import Clock, is_recorded, select
from static_optim.program.slots import Slot


class Statistics:
    def __init__(self) -> None:
        self.found: dict[str, Layer | str] = {}  # for each module: its layer, or why it has none
        self.layer_of: dict[Tensor, Layer] = {}  # by weight and by bias
        self.recorders: dict[Layer, Recorder] = {}
        self.replicas = Replicas()
        self.hooks: Hooks | None = None
        self.are_checked = False

    def layers(self) -> list[Layer]:
        return list(dict.fromkeys(x for x in self.found.values() if isinstance(x, Layer)))

    def index(self) -> None:
        """Map parameters to layers anew, since the model may have replaced them."""
        self.layer_of = {p: x for x in self.layers() for p in (x.weight, x.bias) if p is not None}

    def feed(
        self, layer: Layer, slot: Slot, clock: Clock, product: Callable[..., Tensor]
    ) -> Recorder:
        """Give the layer a recorder, whose sums the slot's rule then finds in its state."""
        factors = [slot.state[f"{side}_factor"] for side in SIDES]
        recorder = self.recorders.get(layer)  # kept if possible, with what it has staged
        if recorder is None or not recorder.fits(factors):
            recorder = self.recorders[layer] = Recorder(factors, clock, product)
        slot.state.update(recorder.stand_ins if recorder.transient else recorder.sums()._asdict())
        slot.borrowed = Sums._fields
        return recorder

    def connect(self, listener: Listener) -> None:
        layers = self.layers()
        self.recorders = {x: self.recorders[x] for x in layers if x in self.recorders}
        if self.hooks is not None and list(self.hooks.by_layer) != layers:
            self.hooks.remove()
            self.hooks = None
        self.hooks = self.hooks or Hooks(layers, listener)
        self.hooks.connect(self.recorders)
        self.are_checked = False

    def report(self, name: str, layer: Layer | str) -> LayerReport:
        if isinstance(layer, str):
            return LayerReport(name, False, layer)
        if layer not in self.recorders or not layer.weight.requires_grad:
            why = "not in the optimizer" if layer.weight.requires_grad else "frozen"
            return LayerReport(name, False, f"its weight is {why}")
        if name != layer.name:
            return LayerReport(name, True, f"it shares the weight of {layer.name!r}")
        parts = [
            f"{side} factor of size {size}" + (", diagonal" if rows < size else "")
            for side, (_, rows, size) in zip(SIDES, self.recorders[layer].shapes, strict=False)
        ]
        return LayerReport(name, True, "; ".join(parts))

    def warn_if_missing(self, clock: Clock, optimizer: str) -> None:
        """Warn, at the first chance, of layers that would go on with identity factors."""
        if self.are_checked or not self.recorders or is_recorded(clock.count) or clock.is_replayed:
            return
        expected = {
            layer.name: recorder
            for layer, recorder in self.recorders.items()
            if layer.weight.grad is not None and clock.due(recorder.period)
        }
        self.are_checked = bool(expected)
        if missing := [name for name, recorder in expected.items() if recorder.sums().samples == 0]:
            warnings.warn(
                f"{optimizer} has gradients but no statistics for layers {missing}. It gathers "
                "them in backward(), from layers called in training mode after attach()",
                stacklevel=1,
            )


def hand_over(
    fed: list[tuple[Slot, Recorder]],
    replicas: Replicas,
    clock: Clock,
    unscale: Tensor | None,
    gradient_scale: float,
) -> None:
    """Make the sums that are due those of all replicas and of the loss that the gradients have."""
    for period in _periods(fed):
        if (due := clock.due(period)) is False:
            continue
        own = [pair for pair in fed if pair[1].period == period]
        sums = [recorder.sums() for _, recorder in own]
        staged = [tensor for each in sums for tensor in each]
        if replicas.count(staged[0]) > 1:
            pooled = select(due, replicas.add_up, [staged], staged)
            for index, tensor in enumerate(staged):
                tensor.copy_(pooled[index])
        for index, (slot, recorder) in enumerate(own):
            if unscale is not None:
                sums[index].output_sum.mul_(unscale.to(recorder.device) ** 2)
            if gradient_scale != 1:
                sums[index].output_sum.mul_(gradient_scale**2)
            if recorder.transient:
                slot.state.update(sums[index]._asdict())


def clear(fed: list[tuple[Slot, Recorder]], clock: Clock) -> None:
    idle = [period for period in _periods(fed) if clock.due(period) is False]
    for slot, recorder in fed:
        if recorder.transient:
            slot.state.update(recorder.stand_ins)
            recorder.clear()
    kept = [each for _, each in fed if not each.transient and each.period not in idle]
    gathering.zero([staged for recorder in kept for staged in recorder.sums()])


def _periods(fed: list[tuple[Slot, Recorder]]) -> list[int]:
    return sorted({recorder.period for _, recorder in fed})
