"""What the pure function knows of one set of parameters: their state's form, and their programs."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from static_optim.backends.dtensor.layout import is_dtensor
from static_optim.backends.pure import Numbers, PureRunner, PureRunnerForXla, PureUntracedRunner
from static_optim.options import CLIP, RECENT_NORMS
from static_optim.program.graph import Kind, Unsupported
from static_optim.program.schedule import Runner, Schedule
from static_optim.program.settings import DeviceSettings
from static_optim.program.slots import Slot
from static_optim.program.tracing import trace
from static_optim.pure.building import Recipe, on_meta
from static_optim.rules.algorithm import Tensors
from static_optim.rules.keyword_parts import WEIGHT_NORM, norm
from static_optim.runtime import spikes
from static_optim.runtime.optimizer import Optimizer
from static_optim.runtime.planning import dispatch, refusals
from static_optim.runtime.planning.jobs import MEASURE, STEP_JOB, Job
from static_optim.runtime.statistics import RECORD
from static_optim.runtime.store.allocation import initial_value

Tree = dict[str, Any]


def form_of(params: Mapping[str, Tensor]) -> dict[str, Any]:
    """All that a layout depends on. The order of the names is no part of it, since JAX sorts."""
    return {name: (tuple(x.shape), x.dtype, x.device) for name, x in params.items()}


def forms_in(state: Tensors) -> dict[str, Any]:
    return {key: (tuple(x.shape), x.dtype) for key, x in state.items()}


class Layout:
    """The slots of an optimizer that is built on tensors without memory, and runners for them.

    Attributes:
        names: Of the parameters, in the groups' order. The other lists follow it.
    """

    def __init__(self, recipe: Recipe, params: Tensors) -> None:
        _check(params)
        self.form, self.device = form_of(params), next(iter(params.values())).device
        # Any other device takes the programs of one that we know nothing of.
        like = self.device if self.device.type in ("cpu", "cuda") else torch.device("meta")
        self.optimizer, names = recipe.build({name: on_meta(x) for name, x in params.items()})
        store, options = self.optimizer._engine.store, self.optimizer.options
        members = store.survey().members
        self.names = [names[member.param] for member in members]
        self.params = [member.param for member in members]
        numbers = {id(group): index for index, group in enumerate(store.groups)}
        self.group_of = [numbers[id(member.terms.group)] for member in members]
        self.slots, self.specs = [], []
        for member in members:
            param = member.param.new_empty((), device=like).expand(member.param.shape)
            member = member._replace(param=param, specs=store.surveyor.specs(param, member.terms))
            self.specs.append(member.specs)
            self.slots.append(store.surveyor.trial_slot(member, {}))
            refusals.check(member, self.slots[-1])

        self.state_forms = [forms_in(slot.state) for slot in self.slots]
        self.settings = settings_of(self.optimizer, like)
        self.clip = None
        if options.max_grad_norm is not None:
            self.clip = store.groups[0].clip_on_device(options.max_grad_norm, like)
        self.measures_norm, self.has_statistics = options.measures_norm, options.statistics
        self.skips_nonfinite, self.spike_deviations = options.skips_nonfinite, options.skip_spikes
        self.step = self._schedule(STEP_JOB)
        self.measure = self._schedule(RECORD if options.statistics else MEASURE)

    def _schedule(self, job: Job) -> Schedule:
        slots: list[Any] = list(map(job.slot_for, self.slots))
        buckets: dict[Any, list[int]] = {}
        for index, slot in enumerate(slots):
            try:
                buckets.setdefault((trace(slot), slot.settings, slot.algorithm), []).append(index)
            except Unsupported:
                buckets[None, index] = [index]
        runners: list[Runner] = []
        shares: list[Any] = []
        kind = PureRunner if self.device.type in ("cpu", "cuda") else PureRunnerForXla
        for (program, *_), indices in buckets.items():
            limit = dispatch.STACKED if program and program.of_kind(Kind.BATCHED) else math.inf
            for part in dispatch.parts(indices, [slots[index].size for index in indices], limit):
                own: list[Slot] = [slots[index] for index in part]
                runners.append(
                    kind(own, program, self.device) if program else PureUntracedRunner(own)
                )
                shares.append(part)
        return Schedule(runners, shares)

    # The state

    def describes(self, state: Tree) -> bool:
        forms = {name: forms_in(own) for name, own in state["params"].items()}
        return forms == dict(zip(self.names, self.state_forms, strict=True))

    def varies(self, group: int, name: str) -> bool:
        """Whether a schedule may set it, unlike the weight decay of Hybrid's Sinkhorn groups."""
        allowed = self.settings[group].ranges[name]
        return isinstance(allowed, tuple) or allowed.low < allowed.high

    def initial(self, params: Tensors) -> Tree:
        device = next(iter(params.values())).device
        state: Tree = {
            "params": {
                name: {key: _filled(spec, params[name]) for key, spec in self.specs[index].items()}
                for index, name in enumerate(self.names)
            },
            "global_step": _tensor([0], torch.int32, device),
            "skipped_steps": _tensor([0], torch.int32, device),
            **self.numbers_of(self.optimizer, device),
        }
        for name, own in state["params"].items() if self.has_statistics else ():
            own[WEIGHT_NORM] = norm(params[name].detach().to(own[WEIGHT_NORM].dtype)).reshape(1)
        if self.measures_norm:
            state["grad_norm"] = _tensor([math.nan], torch.float32, device)
        if self.spike_deviations is not None:
            state[RECENT_NORMS] = _tensor([spikes.EMPTY] * spikes.WINDOW, torch.float32, device)
        return state

    def numbers_of(self, optimizer: Optimizer, device: torch.device) -> Tree:
        """The part of the state that holds the optimizer's settings, like scalars of state."""
        pairs = zip(self.settings, optimizer.param_groups, strict=True)
        tree: Tree = {"groups": [cells_of(settings, group, device) for settings, group in pairs]}
        clip = {CLIP: optimizer.options.max_grad_norm}
        return tree if self.clip is None else tree | cells_of(self.clip, clip, device)


def cells_of(settings: DeviceSettings, values: Mapping[str, Any], device: torch.device) -> Tree:
    """Those of the values that are numbers. A curve stays in the program."""

    def cell(position: Any, value: Any) -> Any:
        if isinstance(position, tuple):
            return tuple(map(cell, position, value))
        return (
            _tensor([float(value)], settings.dtype, device) if isinstance(position, int) else None
        )

    names = [name for name in settings.positions if name in values]
    cells = {name: cell(settings.positions[name], values[name]) for name in names}
    return {name: each for name, each in cells.items() if each is not None}


def _tensor(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(value, dtype=dtype, device="cpu").to(device)


def settings_of(optimizer: Optimizer, device: torch.device) -> list[DeviceSettings]:
    surveyor = optimizer._engine.surveyor
    terms = [surveyor.terms(*numbered) for numbered in enumerate(optimizer.param_groups)]
    return [each.group.on_device(each.algorithm, each.names, device) for each in terms]


def numbers_from(settings: DeviceSettings, given: Mapping[str, Any], like: Tensor) -> Numbers:
    """The inverse of `cells_of`."""
    cells = [like.new_zeros((), dtype=settings.dtype)] * settings.vector.shape[0]
    for name, position in settings.positions.items():
        is_many = isinstance(position, tuple)
        for place, index in enumerate(position if is_many else [position]):
            if isinstance(index, int):
                value = given[name][place] if is_many else given[name]
                if not isinstance(value, Tensor):
                    raise TypeError(f"the state's {name} must be a tensor: use with_settings()")
                cells[index] = value.reshape(()).to(settings.dtype)
    return Numbers(settings, cells)


def _filled(spec: Any, param: Tensor) -> Tensor:
    value = initial_value(spec)
    if spec.shape is None and not isinstance(value, Tensor):
        return torch.full_like(param.detach(), value, dtype=spec.dtype)
    on_host = torch.as_tensor(value, dtype=spec.dtype, device="cpu")
    return (
        on_host.expand(spec.stored_shape(param))
        .clone(memory_format=torch.contiguous_format)
        .to(param.device)
    )


def _check(params: Any) -> None:
    if not (isinstance(params, Mapping) and params):
        raise TypeError("params must be a dict from names to tensors, with at least one")
    seen: dict[int, str] = {}
    for name, param in params.items():
        if not isinstance(param, Tensor) or is_dtensor(param):
            raise TypeError(f"{name!r} must be a tensor and no DTensor, got {type(param).__name__}")
        if seen.setdefault(id(param), name) != name:
            raise ValueError(f"{seen[id(param)]!r} and {name!r} are one tensor: give it just once")
    if len(devices := {param.device for param in params.values()}) > 1:
        raise ValueError(f"the parameters must lie on one device, and they lie on {devices}")
