"""The base class of every optimizer: torch's interface and our public methods, over an engine."""

import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from static_optim import torch_private
from static_optim.options import (
    ADJUSTABLE,
    DEFAULTS,
    FIXED,
    IN_GROUPS,
    RECENT_NORMS,
    Configuration,
    Options,
)
from static_optim.program.clock import HostClock
from static_optim.rules.algorithm import Algorithm, Group, checked_settings, parts_of
from static_optim.rules.direction import MASKS
from static_optim.runtime import counters, statistics, swapping
from static_optim.runtime.bridge import TracedGroup
from static_optim.runtime.checkpoints import reading, writing
from static_optim.runtime.control import LossScale
from static_optim.runtime.engine import Engine
from static_optim.runtime.graphed import Graphed
from static_optim.runtime.planning.dispatch import Path
from static_optim.runtime.plugins import OneAlgorithm, Plugins
from static_optim.runtime.scaling import asking_scaler
from static_optim.runtime.statistics import Statistics
from static_optim.runtime.store.allocation import assign

_TAKEN_SETTINGS = frozenset(("t", "params", "param_names", *writing.STAMP))


class Optimizer(Algorithm, torch_private.TorchProtocols):
    """A `torch.optim.Optimizer` whose step is one static graph.

    A subclass supplies a constructor, `ranges`, `declare`, and `direction` or `rule`.

    >>> import torch, static_optim.authoring as authoring
    >>> class SignSGD(authoring.Optimizer):
    ...     ranges = {"lr": authoring.NON_NEGATIVE}
    ...     rule = staticmethod(lambda p, g, state, hp: (p - hp["lr"] * g.sign(), {}))
    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.sum().backward(); SignSGD([weight], {"lr": 0.25}).step()
    >>> weight.data
    tensor([0.7500])
    """

    _engine: Engine
    _own_step: Callable[[Any, Any], Any]

    # Building

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], **options: Unpack[Options]
    ) -> None:
        name = type(self).__name__
        for key, value in (pair for part in parts_of(type(self)) for pair in part.defaults.items()):
            if key in defaults:
                raise TypeError(f"{name} has two settings {key!r}: rename that of its part")
            defaults = {**defaults, key: options.pop(key, value)}  # type: ignore[misc]
        if unknown := sorted(options.keys() - Options.__annotations__.keys()):
            raise TypeError(f"{name} got unexpected keyword arguments {unknown}")
        for key in _TAKEN_SETTINGS.intersection(defaults):
            raise ValueError(f"{name} has a setting {key!r}, and that name is taken: rename it")
        configuration = Configuration(**options)
        settings = {"maximize": configuration.maximize, **defaults}
        settings |= checked_settings(type(self), settings, "arguments")
        switches = {key: settings.pop(key, None) for key in self.optional}
        switches |= {key: True for key in MASKS if getattr(configuration, key)}
        _assemble(self, configuration, settings)
        defaults = settings | {key: value for key, value in switches.items() if value is not None}
        # Even one that is given its usual value overrides that of groups from another optimizer.
        given = {key: getattr(configuration, key) for key in IN_GROUPS if key in options}
        super().__init__(params, given | defaults)
        self._engine.take_options_from_groups(options)
        self._engine.start({})

    def _plug_in(self, plugins: Plugins) -> None:
        """Add to what the engine is built with. An override calls its parent's first."""

    @staticmethod
    def _check_as_role(group: Group) -> None:
        """Raise `ValueError` if the group's rule cannot do without this class's extensions."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, got {type(param_group).__name__}")
        self._engine.add_group(param_group)

    def preinitialize(self) -> None:
        """Check the groups, and give each trainable parameter its state, where it now lies.

        State that exists keeps its values. A step does the same when it finds the model moved,
        cast or unfrozen.
        """
        if (engine := self._engine).has_started:
            engine.store.catch_up()
            engine.store.expect_replacement(engine.store.groups)
            engine.replan()

    def follow(self, model: nn.Module) -> None:
        """Keep training whichever parameters `model` holds under the names that ours have in it.

        Call it before the model replaces them, as sharding and `load_state_dict(assign=True)` do.
        Afterwards is early enough if the groups have names, or hold just `model.parameters()`.

        >>> import torch, static_optim
        >>> optimizer = static_optim.AdamW((model := torch.nn.Linear(4, 2)).parameters())
        >>> optimizer.follow(model)
        >>> model.bias = torch.nn.Parameter(torch.zeros(2))
        >>> optimizer.param_groups[0]["params"][1] is model.bias
        True
        """
        if not isinstance(model, nn.Module):
            raise TypeError(f"follow needs a torch.nn.Module, got {type(model).__name__}")
        self._engine.store.follow_model(model)

    def share_matrix_work(self, process_group: "torch.distributed.ProcessGroup | None") -> None:
        """Divide orthogonalisations and eigenbases among data-parallel ranks. None ends that.

        All the ranks must call this, and then have the same gradients at each step, as they do
        under DistributedDataParallel. A copy of the optimizer does not inherit it.
        """
        self._engine.share_matrix_work(process_group)

    def span_ranks(self, process_group: "torch.distributed.ProcessGroup | None") -> None:
        """Name the ranks whose optimizers hold the rest of the model, as pipeline stages do.

        Clipping, skipping and a rule's totals then cover all of it. Each rank must call this on
        one optimizer for all its parts, and again on a copy of that. None ends it.
        """
        self._engine.span_ranks(process_group)

    # Attributes

    @property
    def param_groups(self) -> list[Any]:
        engine = self._engine
        if not is_dynamo_compiling():
            return engine.store.groups
        engine.bridge.prepare_to_read()
        plan = engine.plans.current
        # A tuple, because an edit of the list would come after the step in the graph.
        groups = [TracedGroup(plan, engine.bridge, index) for index in range(len(plan.origins))]
        return tuple(groups)  # type: ignore[return-value]

    @param_groups.setter
    @torch_private.never_traced
    def param_groups(self, groups: list[Any]) -> None:
        self._engine.store.replace_groups(groups)

    @property  # type: ignore[override]
    def state(self) -> dict[Any, Any]:
        engine = self._engine
        if is_dynamo_compiling():
            engine.bridge.prepare_to_read()
        else:
            engine.store.side_stream.join()
            engine.store.follow(thorough=False)
            engine.store.provide_if_deferred()
        return engine.store.state

    @state.setter
    def state(self, state: dict[Any, Any]) -> None:
        self._engine.store.replace_state(state, keeps_origin=self._engine.has_started)

    @property
    def options(self) -> Configuration:
        """The shared options. A group may have its own `state_dtype`, `compensate` and `ema`."""
        engine = self._engine
        if is_dynamo_compiling() or not engine.store.groups:
            return engine.surveyor.options
        return engine.surveyor.terms(0, engine.store.groups[0], ADJUSTABLE).options

    @options.setter
    def options(self, options: Configuration) -> None:
        if not isinstance(options, Configuration):
            raise TypeError(f"options is static_optim's own attribute, and cannot be {options!r}")
        changes = options.differences(self.options, tuple(each.name for each in fields(options)))
        for name in changes.keys() & FIXED:
            raise ValueError(f"{name} cannot change once the optimizer is built: build a new one")
        for settings in (self.defaults, *self.param_groups):
            settings.update(changes)
        surveyor = self._engine.surveyor  # a checkpoint tells adjustments by what it was built with
        surveyor.options = replace(options, **surveyor.options.differences(options, ADJUSTABLE))

    @property
    def global_step(self) -> Tensor:
        """The number of steps taken, skipped ones not counted."""
        return self._engine.counters.global_step

    @global_step.setter
    def global_step(self, count: int | Tensor) -> None:
        _set_counter(self._engine.counters, self.global_step, count)

    @property
    def skipped_steps(self) -> Tensor:
        """The number of steps skipped, for a spike or for gradients that were not finite."""
        return self._engine.counters.skipped_steps

    @skipped_steps.setter
    def skipped_steps(self, count: int | Tensor) -> None:
        _set_counter(self._engine.counters, self.skipped_steps, count)

    @property
    def grad_norm(self) -> Tensor:
        """The last step's gradient norm, after unscaling and before clipping.

        It is measured only with `max_grad_norm`, `skip_nonfinite` or `skip_spikes`. Otherwise it
        is NaN.
        """
        return self._engine.counters.grad_norm

    @grad_norm.setter
    def grad_norm(self, norm: float | Tensor) -> None:
        assign(self.grad_norm, norm)

    # Stepping

    @torch_private.unwrapped_by_schedulers
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` returns."""
        return self._own_step(self, closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients. Under `packed=True` they become zeros, even with `set_to_none`."""
        self._engine.zero_grad(set_to_none)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Tells GradScaler to hand the step `grad_scale` and `found_inf`, and not to wait.

        The gradients then stay scaled, which is sound only if no other code runs in the step.
        """
        scaler, given = asking_scaler()
        for extension in () if scaler is None else self._engine.extensions:
            extension.meet_scaler(scaler)  # type: ignore[arg-type]
        own_step = getattr(self.step, "__func__", None) is Optimizer.step
        return given is self and own_step and not torch_private.has_step_hooks(self)

    def graphed(self, iteration: Callable[[], Any]) -> Callable[[], Any]:
        """`iteration` replayed as CUDA graphs, one with the periodic work and one without.

        It must call `step()` once, and read its batch from tensors that stay in place. What it
        returns is overwritten by the next call. This needs `specialize=True`.
        """
        clock = self._engine.counters.clock
        if not (isinstance(clock, HostClock) and self.global_step.is_cuda):
            raise ValueError("graphed() needs specialize=True, and parameters on a GPU")
        return Graphed(iteration, clock)

    def averaged(self) -> AbstractContextManager[None]:
        """A context in which the weights are their averages, for evaluating or saving the model.

        The average is that of `ema`, or else the algorithm's own. Afterwards the trained weights
        are back exactly. Meanwhile a copy of them is held, and a step is refused.
        """
        if not (averages := swapping.averages_in(self._engine)):
            raise RuntimeError(f"{type(self).__name__} keeps no average: build it with ema=0.999")
        return swapping.swapped_in(self._engine, averages)

    # Looking inside

    def statistics(self, model: nn.Module | None = None) -> Statistics:
        """The last step's norms, for each trainable parameter in the groups' order.

        The gradient's is unscaled but not clipped, and the weight's is that after the step. It
        needs `statistics=True`. With `model`, the parameters go by the names that they have there.
        """
        engine = self._engine
        return statistics.read(engine.plan_to_read(), engine.counters.global_step.device, model)

    def paths(self, device: torch.device | str | None = None) -> list[Path]:
        """Which backend updates each trainable parameter outside a compiler, and why.

        With `device="cuda"`, what would happen on a GPU. That needs neither a GPU nor Triton.
        """
        return self._engine.prepare()[0].paths(None if device is None else torch.device(device))

    def state_names_to_sparsify(self) -> list[str]:
        """The state that is aligned with each of its weights, and that a mask should cover too."""
        self._engine.prepare()
        masked: dict[str, bool] = {}
        for member in self._engine.store.survey().members:
            for name, spec in member.specs.items():
                if spec.shape is None:
                    masked[name] = masked.get(name, True) and spec.aligned
        return [name for name in masked if masked[name]]

    # Saving and copying

    def state_dict(self) -> dict[str, Any]:
        before_hooks, after_hooks = torch_private.save_hooks(self)
        for hook in before_hooks:
            hook(self)
        saved = writing.state_dict(self._engine.store, self._engine.counters.saved())
        for hook in after_hooks:
            saved = hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our checkpoint, or torch's of the same algorithm. A refusal changes nothing."""
        before_hooks, after_hooks = torch_private.load_hooks(self)
        for hook in before_hooks:
            state_dict = dict(state_dict)
            state_dict = hook(self, state_dict) or state_dict
        engine = self._engine
        engine.mixture.check_ready()
        engine.store.catch_up()
        try:
            with engine.store.platform.allocating():
                engine.check_checkpoint(checkpoint := reading.read(engine.store, state_dict))
        except ValueError as error:
            is_foreign = isinstance(error, reading.AnotherAlgorithm)
            advice = engine.store.platform.advice_on_foreign_checkpoint() if is_foreign else ""
            name = type(self).__name__
            raise ValueError(f"{name} cannot load this checkpoint: {error}{advice}") from None
        engine.load(checkpoint)
        for hook in after_hooks:
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        engine = self._engine
        engine.store.catch_up()
        own = {"options": engine.surveyor.options, "_groups_have_options": True}
        return super().__getstate__() | own | engine.counters.saved() | engine.mixture.pickled()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Make a copy, or replace the groups and state of this optimizer, as wrappers do."""
        state, is_copy = dict(state), "_engine" not in vars(self)
        counts = {key: state.pop(key) for key in (*counters.SAVED, RECENT_NORMS) if key in state}
        options, settings = state.pop("options", None), state.pop("_own_defaults", None)
        has_options = state.pop("_groups_have_options", False)
        if is_copy:
            _assemble(self, options, dict(state["defaults"]) if settings is None else settings)
        engine, had_key = self._engine, "differentiable" in state.get("defaults", ())
        tables = {name: state.pop(name) for name in ("param_groups", "state") if name in state}
        had_key |= "differentiable" in vars(self).get("defaults", ())
        super().__setstate__(state)
        if not had_key:
            del self.defaults["differentiable"]  # torch has just added it; it is an option here
        self.param_groups = tables.get("param_groups", self.param_groups)
        self.state = tables.get("state", engine.store.state)
        engine.surveyor.given_shapes.update(
            p.shape for p in engine.store.params() if not is_lazy(p)
        )
        if not is_copy:
            for name, count in counts.items():
                if name in engine.counters.saved():
                    _set_counter(engine.counters, engine.counters.saved()[name], count)
            engine.admit_all()
            return
        for group in engine.store.groups:
            if not has_options:
                _drop_ignored_options(group, engine.mixture.settings_of(group))
            group.fallbacks = options.differences(DEFAULTS) | group.fallbacks
        engine.store.claim_state()
        engine.start(counts)


def _assemble(optimizer: Optimizer, options: Configuration, settings: dict[str, Any]) -> None:
    reference = weakref.ref(optimizer)

    def defaults() -> dict[str, Any]:
        return getattr(reference(), "defaults", {})  # a state dict may outlive the optimizer

    plugins = Plugins(OneAlgorithm(type(optimizer), settings, options, defaults))
    optimizer._plug_in(plugins)
    optimizer._engine = Engine(options, plugins, defaults)
    optimizer._own_step = torch_private.private_copy(_observed_step, Optimizer.step)


def _drop_ignored_options(group: dict[str, Any], own: dict[str, Any]) -> None:
    """Remove the options that a group of an earlier release's pickle held to no effect."""
    for key in [key for key in IN_GROUPS if key in group and key not in own]:
        warnings.warn(
            f"A group's {key}={group.pop(key)!r} had no effect, and is dropped.", stacklevel=1
        )


def _set_counter(owner: counters.Counters, counter: Tensor, count: int | Tensor) -> None:
    if count is not counter:  # as after `+=`
        assign(counter, count)
    owner.restart_clock(owner.saved())


def _observed_step(optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
    """The step, inside torch's hooks and profiler range if there are any."""
    # Dynamo skips a frame that does not name torch, so `torch.compiler` is spelled out.
    profiling = not torch.compiler.is_dynamo_compiling() and torch_private.is_profiling()
    if not (profiling or torch_private.has_step_hooks(optimizer)):
        return _step(optimizer, closure)
    return _step_with_hooks(optimizer) if closure is None else _step_with_hooks(optimizer, closure)


def _step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    # torch.amp.GradScaler sets these two for the length of a step.
    scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    optimizer._engine.step(LossScale(scale, found_inf))
    return loss


_step_with_hooks = torch.optim.Optimizer.profile_hook_step(_step)
