"""The base class of every optimizer."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from static_optim import torch_private
from static_optim.distributed import layout
from static_optim.engine.dispatch import Path, place, step_context
from static_optim.engine.slots import Control, Gradients
from static_optim.hyperparameters import Mirror
from static_optim.options import Configuration, Options
from static_optim.rules.algorithm import Algorithm, Group, Rule, checked_settings
from static_optim.rules.state import STEP, State
from static_optim.runtime import checkpoint, members, reading
from static_optim.runtime.allocation import complete, new_scalar
from static_optim.runtime.groups import ParamGroup, TracedGroup
from static_optim.runtime.homes import Homes, may_be_sharded_later
from static_optim.runtime.loans import Loans
from static_optim.runtime.members import Member
from static_optim.runtime.plan import Plan
from static_optim.runtime.plans import Plans
from static_optim.runtime.scaling import asking_scaler
from static_optim.runtime.side_stream import SideStream
from static_optim.runtime.state_table import StateTable


class Optimizer(Algorithm, torch_private.TorchProtocols):
    """A `torch.optim.Optimizer` whose step is one static graph.

    A subclass supplies a constructor, `ranges`, `declare` and `rule`.

    Attributes:
        global_step: The number of steps taken, skipped ones not counted.
        skipped_steps: The number of steps skipped for non-finite gradients.
        grad_norm: The last step's gradient norm, after unscaling and before clipping. It is
            measured only with `max_grad_norm` or `skip_nonfinite`.
    """

    global_step: Tensor
    skipped_steps: Tensor
    grad_norm: Tensor

    _groups: list[Any]
    _state: StateTable
    _group_type: ClassVar[type[ParamGroup]] = ParamGroup

    # Construction

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], **options: Unpack[Options]
    ) -> None:
        if unknown := sorted(options.keys() - Options.__annotations__.keys()):
            raise TypeError(f"{type(self).__name__} got unexpected keyword arguments {unknown}")
        self.options = Configuration(**options)
        defaults = {"maximize": self.options.maximize, **defaults}
        defaults |= checked_settings(type(self), defaults, "arguments")
        self._own_defaults = dict(defaults)  # wrappers add keys of theirs to `defaults`
        self._start()
        super().__init__(params, defaults)
        self._constructing = False
        self._admit(enumerate(self._groups))

    def _start(self) -> None:
        self._constructing = True
        self._token = torch_private.register(self)
        self._own_step = torch_private.private_copy(Optimizer._observed_step, Optimizer.step)
        self._plans, self._homes, self._loans = Plans(), Homes(), Loans()
        self._side_stream = SideStream()
        self._given_shapes: set[torch.Size] = set()
        self._owes_state = False

    def _unwrapped(self) -> "Optimizer":
        """Lightning's wrapper runs our methods as its own, and would keep what they assign."""
        return torch_private.owner_of(self._token)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, got {type(param_group).__name__}")
        # On a copy, so that a refusal leaves the caller's dict as it was.
        group = _with_names_apart(param_group)
        super().add_param_group(group | self._defaults_of(group) | group)
        group = self._groups.pop()
        self._given_shapes.update(param.shape for param in group["params"] if not is_lazy(param))
        self._survey([(len(self._groups), group)])
        param_group.update(group)
        self._groups.append(added := self._group_type.of(param_group))
        if not self._constructing:
            try:
                self._admit([(len(self._groups) - 1, added)])
            except ValueError:
                self._groups.pop()
                raise

    def _admit(self, groups: Iterable[tuple[int, ParamGroup]]) -> None:
        """Give new groups their state, unless a shard of it may be all that this rank needs."""
        groups = list(groups)
        params = [param for _, group in groups for param in group["params"]]
        self._homes.find(params)
        with torch.inference_mode(False):
            self._place_counters()
            for _, group in groups:
                self._mirror(group)
        if self.options.backend == "triton" or any(map(layout.hidden_sharder, params)):
            self.preinitialize()  # some refusals need a plan
        elif self._may_defer(params):
            self._unwrapped()._owes_state = True
        else:
            self._provide(*self._survey(groups))

    def _may_defer(self, params: list[Tensor]) -> bool:
        return may_be_sharded_later(params)

    def preinitialize(self) -> None:
        """Check the groups, and give each trainable parameter its state, where it now lies.

        State that exists keeps its values. A step calls this when it finds the model moved, cast
        or unfrozen.
        """
        if self._constructing:
            return
        groups = self.param_groups
        _check_settings(self, enumerate(groups))
        stateful, idle = self._follow_parameters(moves=True)
        with torch.inference_mode(False):
            self._place_counters()
            mirrors = [self._mirror(group) for group in groups]
            slots = [members.make_slot(self, member) for member in stateful]
        self._plans.add(groups, mirrors, slots, idle, self.options.backend, len(self._state))

    def _survey(self, groups: Iterable[tuple[int, Any]]) -> tuple[list[Member], list[Tensor]]:
        _check_settings(self, groups := list(groups))
        return members.survey(self, groups)

    def _follow_parameters(self, moves: bool) -> tuple[list[Member], list[Tensor]]:
        self._side_stream.join()
        groups = self.param_groups
        params = [param for group in groups for param in group["params"]]
        self._homes.find(params)
        stateful, idle = members.survey(self, enumerate(groups))
        members.hand_over(self._state, stateful, set(params))
        self._unwrapped()._owes_state = False
        self._provide(stateful, idle, moves)
        return stateful, idle

    def _provide(self, stateful: list[Member], idle: list[Tensor], moves: bool = True) -> None:
        self._unwrapped()._owes_state |= any(map(is_lazy, idle))
        if any(m.param.is_cuda and STEP not in self._state.get(m.param, ()) for m in stateful):
            _refuse_during_capture()
        with torch.inference_mode(False):  # state outlives an evaluation that asks for it
            for member in stateful:
                members.provide(member, held := self._state.entry(member.param), moves)
                place(member.param, [held[key] for key in member.specs])

    def _place_counters(self) -> None:
        first = next((param for group in self._groups for param in group["params"]), None)
        for name in (*checkpoint.COUNTERS, "grad_norm"):
            held = getattr(self, name, None)
            if held is None or (first is not None and held.device != first.device):
                dtype = torch.int32 if name in checkpoint.COUNTERS else torch.float32
                device = torch.device("cpu") if first is None else first.device
                setattr(self._unwrapped(), name, new_scalar(dtype, device, held))
                place(None, [getattr(self, name)])

    def _counters(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in checkpoint.COUNTERS}

    def _mirror(self, group: ParamGroup) -> Mirror:
        """The group's settings on the device of its first parameter. Makes them on the others."""
        algorithm, names = self._algorithm_of(group), tuple(self._settings_of(group))
        devices = dict.fromkeys(param.device for param in group["params"]) or [torch.device("cpu")]
        mirrors = [group.mirror(algorithm, names, device) for device in devices]
        place(None, [mirror.vector for mirror in mirrors])
        return mirrors[0]

    # What a subclass with several algorithms changes

    def _algorithm_of(self, group: Group) -> type[Algorithm]:
        return type(self)

    def _settings_of(self, group: Group) -> dict[str, Any]:
        """The settings that the group's algorithm reads, with the values that it was built with."""
        return self._own_defaults

    def _defaults_of(self, group: Group) -> dict[str, Any]:
        return self.defaults

    def _state_of(self, param: Tensor, group: Group) -> dict[str, State]:
        """All the state that the parameter needs, the base class's own included."""
        return complete(self._algorithm_of(group).declare(param, group), param, self.options)

    # Writes to the groups and the state are watched, so both are properties.

    @property
    def param_groups(self) -> list[Any]:
        if not is_dynamo_compiling():
            return self._watched_groups(strict=False)
        torch_private.call_before_each_run(self._token, "_prepare_to_read_groups")
        plan: Any = self._plans.current
        # A tuple, because an edit of the list would come after the step in the graph.
        return tuple(  # type: ignore[return-value]
            [
                TracedGroup(origin, plan.mirrors[index], self._token, index)
                for index, origin in enumerate(plan.origins)
            ]
        )

    @param_groups.setter
    @torch_private.never_traced
    def param_groups(self, groups: list[Any]) -> None:
        self._unwrapped()._groups = groups if isinstance(groups, list) else list(groups)

    def _watched_groups(self, strict: bool) -> list[Any]:
        groups, kind = self._groups, self._group_type
        for index, group in enumerate(groups):
            if not isinstance(group, kind):
                group = groups[index] = kind.of(group)
            group.pull()
        self._homes.follow(groups, self._state, strict)
        return groups

    @property  # type: ignore[override]
    def state(self) -> StateTable:
        if is_dynamo_compiling():
            torch_private.call_before_each_run(self._token, "_prepare_to_read_groups")
            return self._state
        self._side_stream.join()
        if self._owes_state:
            self._follow_parameters(moves=False)
        return self._state

    @state.setter
    def state(self, state: dict[Any, Any]) -> None:
        table = state if isinstance(state, StateTable) else StateTable(state)
        if table is not state and not self._constructing:
            table.origin = state
        table.caches.add(self._plans)
        self._unwrapped()._state = table
        self._plans.clear()

    # Stepping

    @torch_private.unwrapped_by_schedulers
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` returns."""
        return self._own_step(self, closure)

    def _observed_step(self, closure: Callable[[], Any] | None) -> Any:
        # Dynamo skips a frame that does not name torch, so `torch.compiler` is spelled out.
        profiling = not torch.compiler.is_dynamo_compiling() and torch_private.is_profiling()
        if profiling or self._has_step_hooks():
            return _step_with_hooks(self) if closure is None else _step_with_hooks(self, closure)
        return self._step(closure)

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        plan, gradients = self._begin()
        if not gradients.regular and all([grad is None for grad in gradients.tensors]):  # noqa: C419
            torch_private.call_while_tracing(self._token, "_report_idle_step")
        with torch.no_grad(), step_context(plan.slots):
            control = self._control(plan, gradients)
            self._update(plan, gradients, control)
            if control.skip is None:
                self.global_step.add_(1)
            else:
                skipped = control.skip.to(self.global_step.device, torch.int32)
                self.global_step.add_(1 - skipped)
                self.skipped_steps.add_(skipped)
        return loss

    def _report_idle_step(self) -> None:
        if params := self._gather()[0].params:
            self._homes.report_idle_step(params)

    def _update(self, plan: Plan, gradients: Gradients, control: Control) -> None:
        """Apply the rule. An algorithm that couples its parameters extends this."""
        plan.apply(gradients, control)

    def _gather(self) -> tuple[Plan, Gradients]:
        """The plan that serves the groups as they are now, and their gradients."""
        self._side_stream.join()
        self._state.pull()
        groups = self._watched_groups(strict=True)
        if (gradients := self._plans.find(groups)) is None:
            self.preinitialize()
            gradients = self._plans.find(groups)
        assert self._plans.current is not None and gradients is not None
        return self._plans.current, gradients

    def _begin(self, rule: Rule | None = None) -> tuple[Plan, Gradients]:
        """`_gather`, for a step or another rule that is about to write to the state."""
        if is_dynamo_compiling():
            torch_private.call_while_tracing(self._token, "_will_compile", rule)
            torch_private.call_before_each_run(self._token, "_prepare_to_run")
            traced: Any = self._plans.current
            return traced, traced.traced_gradients()
        plan, gradients = self._gather()
        if not plan.has_run:
            self._loans.recall_initial()
            for param in plan.params:
                self._state[param].mark_used()
            plan.has_run = True
        return plan, gradients

    def _will_compile(self, rule: Rule | None) -> None:
        self._plans.compiled_rules |= {None, rule}

    def _prepare_to_run(self) -> None:
        plan = self._begin()[0]
        self._mark_static(plan)
        for rule in self._plans.compiled_rules:
            plan.prepare_to_compile(rule)

    def _prepare_to_read_groups(self) -> None:
        self._mark_static(self._gather()[0])

    def _mark_static(self, plan: Plan) -> None:
        if not plan.is_marked:
            tensors = [*self._counters().values(), self.grad_norm]
            for slot in plan.slots:
                tensors += [slot.mirror.vector, *slot.state.values()]
            for tensor in tensors:
                torch_private.mark_static(tensor)
            plan.is_marked = True

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If so, GradScaler hands the step `grad_scale` and `found_inf`, and does not wait.

        The gradients then stay scaled, which is sound only if no other code runs in the step.
        """
        scaler, given = asking_scaler()
        if scaler is not None:
            self._unwrapped()._meet_scaler(scaler)
        own_step = getattr(self.step, "__func__", None) is Optimizer.step
        return given is self and own_step and not self._has_step_hooks()

    def _meet_scaler(self, scaler: "torch.amp.GradScaler") -> None:
        """For an algorithm that has seen scaled gradients outside the step."""

    def _control(self, plan: Plan, gradients: Gradients) -> Control:
        """Decide how to scale the gradients and whether to skip, without reading any value."""
        options, device = self.options, self.global_step.device
        # torch.amp.GradScaler sets these two for the length of a step.
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        unscale = None if scale is None else scale.to(device).reshape(()).reciprocal()
        skip = (
            None if found_inf is None else plan.on_any_rank(found_inf.to(device).reshape(()) != 0)
        )
        squares = plan.sum_of_squares(gradients, unscale) if options.measures_norm else None
        if squares is None:
            return Control(unscale, skip, unscale)

        norm, multiplier = squares.sqrt().to(device), unscale
        self.grad_norm.copy_(norm.reshape(1))
        if options.max_grad_norm is not None:
            clip = (options.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
            multiplier = clip if unscale is None else unscale * clip
        if options.skip_nonfinite:
            skip = ~norm.isfinite() if skip is None else skip | ~norm.isfinite()
        return Control(multiplier, skip, unscale)

    def zero_grad(self, set_to_none: bool = True) -> None:
        # torch's own breaks the graph.
        if not is_dynamo_compiling():
            if not set_to_none:
                self._side_stream.join()
            if self._owes_state:  # on XLA, state younger than the gradients costs a compile
                self._follow_parameters(moves=False)
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    continue
                if set_to_none:
                    param.grad = None
                else:
                    param.grad.detach().zero_()

    # Looking inside

    def paths(self) -> list[Path]:
        """Which backend updates each trainable parameter outside a compiler, and why."""
        return self._gather()[0].paths()

    def state_names_to_sparsify(self) -> list[str]:
        """The state that has its parameter's shape, which a sparsity mask should cover too."""
        slots = self._gather()[0].slots
        return list(dict.fromkeys(name for slot in slots for name in slot.elementwise))

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        before_hooks, after_hooks = self._save_hooks()
        for hook in before_hooks:
            hook(self)
        # Settings go unchecked: a bad one must not stand in the way of saving.
        groups = self.param_groups
        stateful = {member.param for member in members.survey(self, enumerate(groups))[0]}
        deferred = self._owes_state and not self._state and self._may_defer(list(stateful))
        saved = {
            "state": self._loans.promise(self._saved_state) if deferred else self._saved_state(),
            "param_groups": checkpoint.saved_groups(
                self, groups, stateful, self._counters(), self._loans
            ),
        }
        for hook in after_hooks:
            saved = hook(self, saved) or saved
        return saved

    def _saved_state(self) -> dict[Any, Any]:
        self._state.pull()
        self._follow_parameters(moves=False)
        return checkpoint.saved_state(self._state, self._groups, self._loans)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our checkpoint, or torch's of the same algorithm. A refusal changes nothing."""
        before_hooks, after_hooks = self._load_hooks()
        for hook in before_hooks:
            state_dict = dict(state_dict)
            state_dict = hook(self, state_dict) or state_dict
        self._side_stream.join()
        self._state.pull()
        groups = self.param_groups
        try:
            loaded = reading.read(self, groups, state_dict)
        except ValueError as error:
            raise ValueError(self._refusal(error)) from None
        self._plans.clear()
        self._copy(loaded, groups)
        self._admit(enumerate(groups))
        for hook in after_hooks:
            hook(self)

    def _refusal(self, error: ValueError) -> str:
        return f"{type(self).__name__} cannot load this checkpoint: {error}"

    def _copy(self, loaded: checkpoint.Checkpoint, groups: list[Any]) -> None:
        with torch.inference_mode(False):
            self._place_counters()
            loaded.copy_into(groups, self._state, self._counters(), self._loans)

    def __getstate__(self) -> dict[str, Any]:
        names = ("options", "_own_defaults", *checkpoint.COUNTERS)
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        watched = {name: state.pop(name) for name in ("param_groups", "state") if name in state}
        if "_token" not in vars(self):
            state.setdefault("_own_defaults", dict(state["defaults"]))
            self._start()
        vars(self).update(state)
        for name, value in watched.items():
            setattr(self, name, value)
        defaults = dict(self.defaults)
        super().__setstate__({})
        if "differentiable" not in defaults:
            del self.defaults["differentiable"]  # torch has just added it; it is an option here
        self._constructing = False
        groups = self.param_groups
        self._given_shapes.update(p.shape for g in groups for p in g["params"] if not is_lazy(p))
        self._admit(enumerate(groups))


_step_with_hooks = torch.optim.Optimizer.profile_hook_step(
    lambda optimizer, closure=None: optimizer._step(closure)
)


def _refuse_during_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "The optimizer needs new state, which each replay of this CUDA graph would reset. "
            "Call optimizer.preinitialize() before the capture."
        )


def _check_settings(optimizer: Optimizer, groups: Iterable[tuple[int, Any]]) -> None:
    for index, group in groups:
        checked_settings(optimizer._algorithm_of(group), group, f"group {index}")


def _with_names_apart(group: dict[str, Any]) -> dict[str, Any]:
    """A copy, with `(name, parameter)` pairs split as torch does from 2.6 on."""
    params = group["params"]
    if isinstance(params, Tensor | set):
        return dict(group)
    params = list(params)
    if params and all(isinstance(entry, tuple) for entry in params):
        names, params = map(list, zip(*params, strict=True))
        return {**group, "params": params, "param_names": names}
    return {**group, "params": params}
