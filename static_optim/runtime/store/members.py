"""Working out what each parameter needs, or why it cannot be served. Nothing here writes state."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from static_optim.backends.dtensor import layout
from static_optim.options import ADJUSTABLE, COMMON, PER_GROUP, Configuration
from static_optim.program.memory import is_ordinary
from static_optim.program.slots import Slot
from static_optim.rules.algorithm import Algorithm, Group, Part, checked_settings, declared_with
from static_optim.rules.keyword_parts import AllNorms, Average, Norms
from static_optim.rules.precision import HALF_DTYPES
from static_optim.rules.ranges import POSITIVE, checked_number
from static_optim.rules.state import RESIDUALS, STEP, State
from static_optim.rules.widths import WIDTH_RATIO
from static_optim.runtime.platforms import PlatformOf
from static_optim.runtime.store import wrappers
from static_optim.runtime.store.allocation import check_shapes, stored_shape
from static_optim.runtime.store.groups import ParamGroup
from static_optim.runtime.store.protocols import Mixture, StateExtension
from static_optim.runtime.store.storage import as_saved, coded_in, complete
from static_optim.runtime.store.table import is_initial

_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)
Numbered = Iterable[tuple[int, ParamGroup]]  # groups, each with its index in `param_groups`


class Terms(NamedTuple):
    """A group, with the algorithm and the options that its parameters are trained under."""

    group: ParamGroup
    algorithm: type[Algorithm]
    names: tuple[str, ...]  # of the algorithm's settings
    options: Configuration

    @property
    def measures_norm(self) -> bool:
        return self.options.in_group(self.group, self.names, ADJUSTABLE).measures_norm

    @property
    def parts(self) -> tuple[type[Part], ...]:
        """Those that its options put around the rule."""
        parts: tuple[type[Part], ...] = (Average,) if self.group.averages(self.names) else ()
        if not self.options.statistics:
            return parts
        return *parts, Norms if self.measures_norm else AllNorms


class Member(NamedTuple):
    """A parameter that needs state, with the declarations of that state."""

    name: str
    param: Tensor
    terms: Terms
    specs: dict[str, State]
    sharder: str | None  # what has cut it into shards that it does not show

    def refusal(self, error: ValueError) -> ValueError:
        return ValueError(f"{self.terms.algorithm.__name__} cannot update {self.name}: {error}")


class Survey(NamedTuple):
    members: list[Member]
    idle: list[Tensor]  # frozen or lazy


class Surveyor:
    """Asks the mixture, the extensions and the platform what the parameters need.

    Attributes:
        options: As the optimizer was built. Groups may override them.
        given_shapes: Those of the parameters that have come through `add_param_group`.
        wrapper: What has built the optimizer on this rank's part of the model, if anything.
    """

    def __init__(
        self,
        options: Configuration,
        mixture: Mixture,
        extensions: Sequence[StateExtension],
        platform_of: PlatformOf,
    ) -> None:
        self.options, self.mixture = options, mixture
        self.extensions, self.platform_of = extensions, platform_of
        self.given_shapes: set[torch.Size] = set()
        self.wrapper = wrappers.building_wrapper()

    # Groups

    def terms(self, index: int, group: ParamGroup, reads: tuple[str, ...] = PER_GROUP) -> Terms:
        """What the group is trained under. It may override the options that this `reads`."""
        algorithm, names = self.mixture.algorithm_of(group), tuple(self.mixture.settings_of(group))
        try:
            return Terms(group, algorithm, names, self.options.in_group(group, names, reads))
        except ValueError as error:
            raise ValueError(f"{algorithm.__name__}, group {index}: {error}") from None

    def check_settings(self, groups: Numbered) -> None:
        for index, group in groups:
            checked_settings(self.mixture.algorithm_of(group), group.origin, f"group {index}")
            if WIDTH_RATIO in group and WIDTH_RATIO not in self.mixture.settings_of(group):
                checked_number(f"{WIDTH_RATIO} of group {index}", group[WIDTH_RATIO], POSITIVE)

    def common_options(self, groups: Numbered) -> Configuration:
        """The options of the whole optimizer, on which the groups must agree."""
        each = [
            (i, self.terms(i, group, (*COMMON, "differentiable")).options) for i, group in groups
        ]
        (first, common), *others = each or [(0, self.options)]
        for index, options in others:
            for name, value in options.differences(common, COMMON).items():
                raise ValueError(
                    f"{name} concerns all groups together, but it is {getattr(common, name)!r} in "
                    f"group {first} and {value!r} in group {index}: give them all the same value"
                )
        return common

    # Parameters

    def survey(self, groups: Numbered, state: Mapping[Any, Any]) -> Survey:
        """Check every parameter, and tell those that need state from the rest."""
        members: dict[Tensor, Member] = {}  # by parameter, so that a tied weight is updated once
        idle: list[Tensor] = []
        for index, group in groups:
            terms = self.terms(index, group)
            for name, param in named_params(group.origin, index):
                member = None if is_lazy(param) else self.checked(name, param, terms)
                held = state.get(param, {})
                if member is None or not (STEP in held or will_train(param)):
                    idle.append(param)
                    continue
                specs = self.specs(param, terms)
                if not is_initial(held):
                    known = {key: held[key] for key in held.keys() - RESIDUALS}
                    check_shapes(known, as_saved(specs, known, param), param, name)
                members.setdefault(param, member._replace(specs=specs))
        return Survey(list(members.values()), idle)

    def checked(self, name: str, param: Tensor, terms: Terms) -> Member:
        """The parameter as a member that has no specs yet, or the reason that it cannot be one."""
        member = Member(name, param, terms, {}, self.hidden_sharder(param))
        self.platform_of(param.device).check(terms.options)
        try:
            _check(member)
        except ValueError as error:
            raise member.refusal(error) from None
        return member

    def specs(self, param: Tensor, terms: Terms) -> dict[str, State]:
        """All the tensors that hold the parameter's state, its count and residual included."""
        declared = self.mixture.declare(param, terms.group.origin)
        for extension in self.extensions:
            declared = declared | extension.declare(param, terms.group.origin, terms.algorithm)
        for part in terms.parts:
            declared = declared_with(part, declared, param, terms.group)
        narrowing = self.platform_of(param.device).narrowing_variable()
        return complete(declared, param, terms.options, narrowing)

    def hidden_sharder(self, param: Tensor) -> str | None:
        """The wrapper, if any, that has cut the parameter into shards without marking them."""
        if self.wrapper == wrappers.XLA_ZERO:
            return self.wrapper
        # DeepSpeed puts unmarked vectors in the groups, each a stretch of many parameters.
        swapped_in = type(param) is Tensor and param.shape not in self.given_shapes
        if swapped_in and param.ndim == 1 and "deepspeed" in sys.modules:
            return "DeepSpeed"
        return layout.hidden_sharder(param)

    # Slots

    def slot(self, member: Member, tensors: Mapping[str, Tensor], state: Mapping[Any, Any]) -> Slot:
        """The member with these tensors as its state, in the form that a runner takes."""
        name, param, terms, specs, _ = member
        anchors = tuple(key for key, spec in specs.items() if isinstance(spec.initial, str))
        task = self.mixture.task_for(terms.algorithm)
        slot = Slot(
            name,
            param,
            state={key: tensors[key] for key in specs},
            scalars=tuple(key for key, spec in specs.items() if spec.shape == ()),
            elementwise=tuple(key for key, spec in specs.items() if spec.shape is None),
            settings=terms.group.on_device(terms.algorithm, terms.names, param.device),
            algorithm=terms.algorithm,
            task=task._replace(anchors=anchors, coded=coded_in(specs), parts=terms.parts),
            shared=tuple(key for key, spec in specs.items() if spec.shared),
            divided=tuple(key for key, spec in specs.items() if spec.divided),
        )
        for extension in self.extensions:
            extension.describe(slot, state)
        for fact in (fact for fact, _ in slot.task.facts if fact in terms.names):
            raise member.refusal(ValueError(f"the name {fact!r} is taken: rename that setting"))
        return slot

    def trial_slot(self, member: Member, state: Mapping[Any, Any]) -> Slot:
        """A slot whose state has no memory. Its rule can be traced before anything is changed."""
        tensors = {
            key: torch.empty(stored_shape(spec, member.param), dtype=spec.dtype, device="meta")
            for key, spec in member.specs.items()
        }
        return self.slot(member, tensors, state)


def named_params(group: Group, group_index: int) -> Iterator[tuple[str, Tensor]]:
    """Each parameter, with the words by which an error names it."""
    names = group.get("param_names", ())
    for index, param in enumerate(group["params"]):
        label = repr(names[index]) if index < len(names) else f"{index} of group {group_index}"
        yield f"parameter {label}", param


def will_train(param: Tensor) -> bool:
    """Whether the parameter has a gradient or can expect one. An empty shard of FSDP's cannot."""
    is_empty_shard = layout.is_flat_parameter(param) and param.numel() == 0
    return param.grad is not None or (param.requires_grad and not is_empty_shard)


def cannot_see(what: str, sharder: str) -> ValueError:
    instead = "SPMD" if "xla" in sharder.lower() else "fully_shard"
    return ValueError(f"{what} cannot see across the shards of {sharder}: use {instead}")


def _check(member: Member) -> None:
    param, sharder, (group, algorithm, _, options) = member.param, member.sharder, member.terms
    if param.dtype not in _DTYPES or param.layout != torch.strided:
        kind = param.dtype if param.dtype not in _DTYPES else param.layout
        raise ValueError(f"it must be dense and real floating point, not {kind}")
    if layout.is_dtensor(param):
        layout.layout_of(param)
    if options.packed:
        _check_packable(param, sharder)
    if sharder and member.terms.measures_norm:
        raise cannot_see("max_grad_norm, skip_nonfinite and skip_spikes", sharder)
    if sharder and options.statistics:
        raise cannot_see("statistics", sharder)
    if sharder and options.state_dtype == torch.int8:
        raise cannot_see("the blocks of state_dtype=torch.int8", sharder)
    try:
        algorithm.check_param(param, group.origin)
    except ValueError:
        if sharder is None:
            raise
        raise cannot_see("rules for matrices", sharder) from None


def _check_packable(param: Tensor, sharder: str | None) -> None:
    if layout.is_dtensor(param) or sharder:
        raise ValueError(f"packed=True must own its memory, and so must {sharder or 'a DTensor'}")
    if not (is_ordinary(param) or param.is_meta):
        raise ValueError(
            "packed=True needs an ordinary tensor on a CPU or a GPU, "
            f"not a {type(param).__name__} on {param.device}"
        )
    if param.is_cpu and param.is_shared():
        raise ValueError("packed=True would take it out of shared memory")
