"""The base class of every optimizer."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from static_optim import checkpoint, torch_private
from static_optim.engine import binding
from static_optim.engine.dispatch import Path, place, step_context
from static_optim.engine.homes import Homes
from static_optim.engine.plan import Plan, make_plan
from static_optim.engine.side_stream import SideStream
from static_optim.engine.slots import Control, Gradients, Tensors, Update
from static_optim.groups import ParamGroup, TracedGroup, checked_settings
from static_optim.hyperparameters import Hyperparameters
from static_optim.options import Configuration, Options
from static_optim.ranges import Ranges
from static_optim.state import State, complete, new_scalar
from static_optim.watched import Staleness, StateTable

Group = Mapping[str, Any]


class Optimizer(torch_private.TorchProtocols):
    """A `torch.optim.Optimizer` whose step is one static graph.

    A subclass supplies a constructor, `ranges`, `declare` and `rule`.

    Attributes:
        global_step: The number of steps taken, skipped ones not counted.
        skipped_steps: The number of steps skipped for non-finite gradients.
        grad_norm: The last step's gradient norm, after unscaling and before clipping. It is
            measured only with `max_grad_norm` or `skip_nonfinite`.
    """

    ranges: ClassVar[Ranges] = {}
    """The settings that may be scheduled, `lr` among them. The rule gets these as tensors."""

    global_step: Tensor
    skipped_steps: Tensor
    grad_norm: Tensor

    # What an algorithm supplies

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        """The state of one parameter."""
        return {}

    @staticmethod
    def rule(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        """The new parameter and the state that changes, as a pure function.

        `hp` holds the group's settings. The step count, 1 on the first step, is the integer
        `state["step"]` and the float `hp["t"]`. Branch on shapes and on settings outside
        `ranges`; choose between values with `torch.where`.
        """
        raise NotImplementedError

    @staticmethod
    def check_group(group: Group) -> None:
        """Raise `ValueError` for settings that `ranges` cannot rule out."""

    @staticmethod
    def check_param(param: Tensor, group: Group) -> None:
        """Raise `ValueError` for a parameter that the rule cannot update."""

    @classmethod
    def adopt(cls, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        """Rewrite, in place, one group of another library's checkpoint, or raise `ValueError`."""

    @classmethod
    def checkpoint_name(cls) -> str:
        """The name in a checkpoint. A subclass that keeps our rule keeps our name."""
        for base in cls.__mro__:
            if "rule" in vars(base) or base.__module__.startswith("static_optim.algorithms."):
                break
        return base.__name__

    # Construction

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], **options: Unpack[Options]
    ) -> None:
        if unknown := sorted(options.keys() - Options.__annotations__.keys()):
            raise TypeError(f"{type(self).__name__} got unexpected keyword arguments {unknown}")
        self.options = Configuration(**options)
        defaults = {"maximize": self.options.maximize, **defaults}
        defaults |= checked_settings(type(self), defaults, "arguments")
        self._start_unplanned()
        self._constructing = True
        super().__init__(params, defaults)
        self._constructing = False
        self.preinitialize()

    def _start_unplanned(self) -> None:
        self._token = torch_private.register(self)
        self._own_step = torch_private.private_copy(Optimizer._observed_step, Optimizer.step)
        self._staleness = Staleness()
        self._homes = Homes()
        self._plan = Plan([], [], [], self.options.backend)
        self._side_stream: SideStream | None = None
        self._constructing = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, got {type(param_group).__name__}")
        group = _with_names_apart(param_group)
        super().add_param_group(group | self._defaults_of(group) | group)
        if not self._constructing:
            try:
                self.preinitialize()
            except ValueError:
                self.param_groups.pop()
                raise

    def preinitialize(self) -> None:
        """Check the groups, and give each trainable parameter its state, where it now lies.

        State that exists keeps its values. The constructor calls this, and so does a step that
        finds the model moved, cast or unfrozen.
        """
        if self._constructing:
            return
        self._staleness.stale = True
        groups = self._groups
        groups[:] = [g if isinstance(g, ParamGroup) else ParamGroup(g) for g in groups]
        for index, group in enumerate(groups):
            checked_settings(self._algorithm_of(group), group, f"group {index}")
        members, frozen = self._follow_parameters()
        for group in groups:
            group.bind(self._algorithm_of(group), self._defaults_of(group), self._staleness)
        slots = [binding.make_slot(member, self._state) for member in members]
        place(slots, [self.global_step, self.skipped_steps, self.grad_norm])
        if not self._plan.still_serves(groups, slots):
            plan = make_plan(groups, slots, frozen, self.options.backend)
            if self.options.backend == "triton":
                plan.batches()  # refuses now what it cannot serve
            self._plan = plan
        self._staleness.stale = False

    def _follow_parameters(self) -> tuple[list[binding.Member], list[Tensor]]:
        self._wait()
        params = [param for group in self.param_groups for param in group["params"]]
        self._homes.find(params)
        binding.hand_over(self._state, self._plan.members, params)
        members, frozen = binding.survey(self)
        for member in members:
            binding.allocate_state(member, self._state)

        device = params[0].device if params else torch.device("cpu")
        for name in (*checkpoint.COUNTERS, "grad_norm"):
            held = getattr(self, name, None)
            if held is None or held.device != device:
                dtype = torch.int32 if name in checkpoint.COUNTERS else torch.float32
                setattr(self, name, new_scalar(dtype, device, held))
        return members, frozen

    def _algorithm_of(self, group: Group) -> "type[Optimizer]":
        return type(self)

    def _defaults_of(self, group: Group) -> dict[str, Any]:
        """The settings that the group's algorithm reads, with their defaults."""
        return self.defaults

    def _state_of(self, param: Tensor, group: Group) -> dict[str, State]:
        """All the state that the parameter needs, the base class's own included."""
        return complete(self._algorithm_of(group).declare(param, group), param, self.options)

    # Writes to the groups and the state are watched, so both are properties.

    @property
    def param_groups(self) -> list[Any]:
        if not is_dynamo_compiling():
            self._homes.follow(self._groups, self._state)
            return self._groups
        plan = self._traced_plan()
        return [
            TracedGroup(twin, plan.mirrors[index], self._token, index)
            for index, twin in enumerate(plan.twins)
        ]

    @param_groups.setter
    def param_groups(self, groups: list[Any]) -> None:
        self._groups = groups
        self._staleness.stale = True

    @property  # type: ignore[override]
    def state(self) -> StateTable:
        self._wait()
        return self._state

    @state.setter
    def state(self, state: Mapping[Any, Any]) -> None:
        self._state = StateTable(state)
        self._state.staleness = self._staleness
        self._staleness.stale = True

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
        plan, gradients = self._gather()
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
        if self._plan.slots:
            self._homes.report_idle_step(self._plan.params)

    def _update(self, plan: Plan, gradients: Gradients, control: Control) -> None:
        """Apply the rule. An algorithm that couples its parameters extends this."""
        plan.apply(gradients, control)

    def _wait(self) -> None:
        """Let work on a side stream finish before state is read or gradients are overwritten."""
        if self._side_stream is not None:
            self._side_stream.join()
            self._side_stream = None

    def _gather(self) -> tuple[Plan, Gradients]:
        if is_dynamo_compiling():
            plan = self._traced_plan()
            return plan, plan.traced_gradients()
        self._wait()
        self._homes.follow(self._groups, self._state, strict=True)
        gradients = None if self._staleness.stale else self._plan.gradients(self._groups)
        if gradients is None:
            self.preinitialize()
            gradients = self._plan.gradients(self._groups)
        assert gradients is not None
        return self._plan, gradients

    def _traced_plan(self) -> Plan:
        torch_private.call_while_tracing(self._token, "_prepare_for_tracing")
        # Read so that Dynamo guards on them.
        assert not self._staleness.stale and self._side_stream is None
        return self._plan

    def _prepare_for_tracing(self) -> None:
        plan = self._gather()[0]
        tensors = [self.global_step, self.skipped_steps, self.grad_norm]
        for slot in plan.slots:
            tensors += [slot.mirror.vector, *slot.state.values()]
        for tensor in tensors:
            torch_private.mark_static(tensor)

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
        if not set_to_none:
            self._wait()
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
        # Not `preinitialize`: a bad setting must not stand in the way of saving.
        self._follow_parameters()
        with self.register_state_dict_post_hook(checkpoint.stamp, prepend=True):  # type: ignore[arg-type]
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our checkpoint, or torch's of the same algorithm. A refusal changes nothing."""
        before_hooks, after_hooks = self._load_hooks()
        for hook in before_hooks:
            state_dict = dict(state_dict)
            state_dict = hook(self, state_dict) or state_dict
        self._follow_parameters()
        try:
            loaded = checkpoint.read(self, state_dict)
        except ValueError as error:
            raise ValueError(
                f"{type(self).__name__} cannot load this checkpoint: {error}"
            ) from None
        loaded.copy_into(self)
        self.preinitialize()
        for hook in after_hooks:
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: getattr(self, name) for name in ("options", *checkpoint.COUNTERS)}
        return super().__getstate__() | kept

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        watched = {name: state.pop(name) for name in ("param_groups", "state")}
        super().__setstate__(state)
        self.defaults.pop("differentiable")  # torch has just added it; it is an option here
        self._start_unplanned()
        for name, value in watched.items():
            setattr(self, name, value)
        self.preinitialize()


_step_with_hooks = torch.optim.Optimizer.profile_hook_step(
    lambda optimizer, closure=None: optimizer._step(closure)
)


def _with_names_apart(group: dict[str, Any]) -> dict[str, Any]:
    """Split `(name, parameter)` pairs as torch does from 2.6 on."""
    params = group["params"]
    if isinstance(params, Tensor | set):
        return group
    params = list(params)
    if params and all(isinstance(entry, tuple) for entry in params):
        names, params = map(list, zip(*params, strict=True))
        return group | {"params": params, "param_names": names}
    return group | {"params": params}
