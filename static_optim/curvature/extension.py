"""The extension that brings a model's statistics into the step."""

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from static_optim import torch_private
from static_optim.authoring import Group, Hyperparameters, Optimizer, State, Tensors, Update
from static_optim.curvature import statistics
from static_optim.curvature.layers import Layer, LayerReport, LayerView, find_layers
from static_optim.curvature.recorder import Recorder, Sums, without_autocast
from static_optim.curvature.replicas import Replicas
from static_optim.program.clock import Clock
from static_optim.program.slots import Control, Gradients, Slot
from static_optim.program.tracing import trace
from static_optim.rules.algorithm import Algorithm, Rule
from static_optim.rules.primitives import across_parameters
from static_optim.rules.ranges import POSITIVE, checked_number
from static_optim.runtime.engine import Engine
from static_optim.runtime.planning.dispatch import product_on
from static_optim.runtime.planning.jobs import Job, with_rule
from static_optim.runtime.planning.plan import Plan
from static_optim.runtime.plugins import Extension

LARGE_SHARE = 0.3  # of the weights, left to plain SGD
_SLOW_EIGH = (
    'solver="eigh" is very slow on XLA, and without specialize=True it runs at every step. '
    'The default, solver="tracking", takes only matrix products.'
)


class LayerAlgorithm(Algorithm):
    """What an algorithm supplies if its rule reads the statistics of layers."""

    preconditions: ClassVar[bool | None] = None
    """Whether the rule preconditions the gradient by itself. If not, it gets a preconditioned one.

    A subclass that overrides the rule should say. One that does not is taken to precondition if
    its rule reads the eigenvalues and calls `total`, as a call of its parent's does.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__:  # what was said of one rule does not hold for another
            if "preconditions" in vars(base):
                return
            if not {"rule", "direction"}.isdisjoint(vars(base)):
                cls.preconditions = None
                return

    @staticmethod
    def declare_layer(layer: LayerView, group: Group) -> dict[str, State]:
        """The state of a layer's weight or bias, beyond what `declare` gives every parameter."""
        raise NotImplementedError

    @staticmethod
    def _statistics_period(settings: Group) -> int:
        """How many steps lie between the batches whose statistics are taken."""
        raise NotImplementedError

    @staticmethod
    def take_statistics(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        """A rule that runs before each step, and finds the batch's `Sums` in its state."""
        raise NotImplementedError

    @staticmethod
    def preconditioned(grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        """What takes the place of the gradient, and the state that changes."""
        raise NotImplementedError


def _taking_statistics(slot: Slot) -> Slot | None:
    algorithm = slot.algorithm
    return (
        with_rule(slot, algorithm.take_statistics)
        if issubclass(algorithm, LayerAlgorithm)
        else None
    )


TAKE_STATISTICS = Job("take statistics", _taking_statistics)


class Curvature(Extension):
    """Hooks a model, gives its layers' slots their factors, and commits statistics in each step."""

    jobs = (TAKE_STATISTICS,)

    def __init__(self, optimizer: Optimizer) -> None:
        self.token, self._name = torch_private.register(self), type(optimizer).__name__
        self._optimizer = weakref.ref(optimizer)
        self._listener = _Listener(self)
        self.statistics = statistics.Statistics()
        self.scaler: torch.amp.GradScaler | None = None
        self._fed: list[tuple[Slot, Recorder]] = []  # the current plan's weights
        self._clock: Any = None
        self.gradient_scale = 1.0  # by which other code multiplies the gradients after backward()
        self._has_compared_replicas = False

    @property
    def _engine(self) -> Engine:
        return self._optimizer()._engine  # type: ignore[union-attr]

    # The model

    def watched(self) -> set[Tensor]:
        """The parameters whose algorithm reads statistics."""
        engine = self._engine
        groups = [(g, engine.mixture.algorithm_of(g)) for g in engine.store.groups]
        return {p for g, kind in groups if issubclass(kind, LayerAlgorithm) for p in g["params"]}

    def attach(self, model: nn.Module, process_group: Any, gradient_scale: float = 1.0) -> None:
        gradient_scale = checked_number("gradient_scale", gradient_scale, POSITIVE)
        if wrapper := self._engine.surveyor.wrapper:
            raise ValueError(f"{self._name} needs whole layers, which {wrapper} takes apart")
        self._engine.store.catch_up()
        owned, before = self.watched(), (self.statistics.found, self.statistics.replicas)
        found = find_layers(model, {param for param in owned if param.requires_grad})
        if not any(isinstance(layer, Layer) and layer.weight in owned for layer in found.values()):
            raise ValueError(
                f"{self._name} found no Linear or Conv2d layer in {type(model).__name__} "
                "whose weight is among its parameters. Attach the model that they belong to, "
                "or use another optimizer"
            )
        if process_group is None and isinstance(model, DistributedDataParallel):
            process_group = model.process_group
        try:
            self.watch(found, Replicas(process_group))
        except ValueError:
            self.watch(*before)
            raise
        self.gradient_scale = gradient_scale
        if not before[0]:
            self._warn_of_plain_weights(model, owned)

    def detach(self) -> None:
        self.watch({}, self.statistics.replicas)

    def watch(self, found: dict[str, Layer | str], replicas: Replicas) -> None:
        self.statistics.found, self.statistics.replicas = found, replicas
        self._has_compared_replicas = False
        self._engine.replan()

    def reports(self) -> list[LayerReport]:
        self._require_model()
        self._engine.prepare()
        return [self.statistics.report(*pair) for pair in self.statistics.found.items()]

    def follow_model(self, is_traced: bool) -> None:
        """Catch up with a moved model, since its hooks run before the step that would notice."""
        if self.statistics.hooks is not None and self.statistics.hooks.are_left_behind():
            self._engine.plans.clear()
            self._engine.prepare()
        for recorder in self.statistics.recorders.values() if is_traced else ():
            recorder.hold_placeholders()

    def _require_model(self) -> None:
        if not self.statistics.found and self.watched():
            raise RuntimeError(
                f"{self._name} has no model: call attach(model) before the forward pass"
            )

    def _warn_of_plain_weights(self, model: nn.Module, owned: set[Tensor]) -> None:
        trained = {n: p for n, p in model.named_parameters() if p.requires_grad and p in owned}
        plain = {n: p.numel() for n, p in trained.items() if p not in self.statistics.layer_of}
        share = sum(plain.values()) / max(1, sum(param.numel() for param in trained.values()))
        if share > LARGE_SHARE:
            names = sorted(plain, key=plain.__getitem__, reverse=True)
            warnings.warn(
                f"{self._name} gives {share:.0%} of the weights plain SGD, at a rate that "
                f"may barely move them: {', '.join(names[:5])}"
                + (f" and {len(names) - 5} more" if len(names) > 5 else "")
                + ". layers() says why. Hybrid can give them another algorithm.",
                stacklevel=4,
            )

    # State and slots

    def before_survey(self) -> None:
        self.statistics.index()
        stages, replicas = self._engine.stages, self.statistics.replicas
        spans_all = stages is not None and stages.size == dist.get_world_size()
        replicas.is_alone = spans_all and not replicas.is_named

    def replaced(self, old: Tensor, new: Tensor) -> None:
        if (layer := self.statistics.layer_of.get(old)) and layer.weight is old:
            warnings.warn(
                f"The layer {layer.name!r} has been replaced, and {self._name} has no hooks on the "
                "new one. Call attach(model) again.",
                stacklevel=1,
            )

    def declare(self, param: Tensor, group: Group, algorithm: type[Algorithm]) -> dict[str, State]:
        layer = self.statistics.layer_of.get(param)
        if layer is None or not issubclass(algorithm, LayerAlgorithm):
            return {}
        view = layer.view(param)
        if not view.is_bias and param.numel() != view.groups * view.outputs * view.inputs:
            raise ValueError(
                f"the weight of layer {layer.name!r} is sharded or resized, and the factors need "
                "whole layers on every rank: use DistributedDataParallel"
            )
        return algorithm.declare_layer(view, group)

    def describe(self, slot: Slot, state: Mapping[Any, Any]) -> None:
        if not issubclass(slot.algorithm, LayerAlgorithm):
            return
        for name in slot.state.keys() & Sums._fields:
            raise ValueError(
                f"the name {name!r} is taken by a layer's statistics: rename that state"
            )
        param, layer = slot.param, self.statistics.layer_of.get(slot.param)
        if layer is not None and param is not layer.weight:
            has_factors = "input_factor" in state.get(layer.weight, ())
            layer = layer if has_factors and layer.weight.requires_grad else None
        facts = (
            ("layer", layer and layer.view(param)),
            ("replicas", self.statistics.replicas.count(param)),
        )
        slot.task = slot.task._replace(facts=slot.task.facts + facts)
        slot.layer = layer.name if layer else ""

    def admitted(self) -> None:
        if self.statistics.hooks is not None:
            self.statistics.hooks.reconnect_later()

    def planning(self, slots: list[Slot], clock: Clock) -> bool:
        gathered, backend = self.statistics, self._engine.surveyor.options.backend
        was_fed, self._fed, self._clock = bool(self._fed), [], clock
        layered: Any = [
            (slot, gathered.layer_of[slot.param])
            for slot in slots
            if dict(slot.task.facts).get("layer")
        ]
        needs_help = set()
        for slot, layer in (pair for pair in layered if pair[0].param is pair[1].weight):
            device, flags = slot.param.device, slot.settings.constants
            if device.type == "xla" and flags.get("solver") == "eigh":
                warnings.warn(_SLOW_EIGH, stacklevel=1)
            recorder = gathered.feed(layer, slot, clock, product_on(device, backend))
            recorder.period = slot.algorithm._statistics_period(flags)
            self._fed.append((slot, recorder))
            needs_help |= set() if _preconditions(slot) else {layer}
        for slot in (slot for slot, layer in layered if layer in needs_help):
            rule = _after_preconditioning(slot.algorithm.preconditioned, slot.task.rule)
            slot.task = slot.task._replace(rule=rule)
        gathered.connect(self._listener)
        return was_fed or bool(self._fed)  # `_fed` serves one plan

    def prepared(self) -> None:
        for _, recorder in self._fed:
            recorder.keep_in_place()

    # The step

    def check_step(self, groups: list[Any]) -> None:
        self._require_model()
        if self._fed and not self._has_compared_replicas:
            self.statistics.replicas.require_alike({x.layer: x.param for x, _ in self._fed})
            self._has_compared_replicas = True

    def meet_scaler(self, scaler: "torch.amp.GradScaler") -> None:
        self.scaler = scaler

    def update(
        self, proceed: Callable[[], None], plan: Plan, gradients: Gradients, control: Control
    ) -> None:
        if len(self._fed) == 0:
            proceed()
            return
        self._warn_if_missing()
        clock, unscale = control.clock, control.unscale
        if unscale is None and self.scaler is not None and self.scaler.is_enabled():
            unscale = 1 / self.scaler.scale(clock.count.new_ones((), dtype=torch.float32))
        with without_autocast(clock.count.device):
            statistics.hand_over(
                self._fed, self.statistics.replicas, clock, unscale, self.gradient_scale
            )
            # That rule reads no gradient. A layer that is idle here may be used on another rank.
            plan.apply(Gradients(plan.params, True), control, TAKE_STATISTICS)
            statistics.clear(self._fed, clock)
            proceed()

    @torch_private.while_tracing
    def _warn_if_missing(self) -> None:
        self.statistics.warn_if_missing(self._clock, self._name)

    def zero_grad(self) -> None:
        statistics.clear(self._fed, self._clock)

    def loaded(self) -> None:
        for recorder in self.statistics.recorders.values():
            recorder.clear()


class _Listener:
    """What the model's hooks hold. It does not keep the optimizer alive."""

    def __init__(self, curvature: Curvature) -> None:
        self.token, self._curvature = torch_private.register(self), weakref.proxy(curvature)

    @torch_private.while_tracing
    def follow_model(self, is_traced: bool) -> None:
        self._curvature.follow_model(is_traced)

    @torch_private.while_tracing
    def warn_of_substituted_weight(self) -> None:
        warnings.warn(
            "The optimizer gathers no statistics under torch.func or nn.DataParallel, which "
            "substitute the weights: call the model itself, then backward()",
            stacklevel=1,
        )


def _preconditions(slot: Any) -> bool:
    """Whether the rule of a layer's weight preconditions the gradient by itself."""
    if slot.algorithm.preconditions is not None and slot.task.rule == slot.algorithm.rule:
        return slot.algorithm.preconditions
    program = trace(slot)
    eigen = [node for name, node in program.stored.items() if "_eigen" in name]
    return across_parameters in program.primitives and any(x in program.nodes for x in eigen)


@functools.cache
def _after_preconditioning(preconditioned: Callable[..., Update], rule: Rule) -> Rule:
    """The rule, given the preconditioned gradient."""

    def composed(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        update, changed = preconditioned(grad, state, hp)
        state.update(changed)
        return rule(param, update, state, hp)

    return composed
