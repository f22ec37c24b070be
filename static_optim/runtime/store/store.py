"""An optimizer's groups and state. Outside a step's arithmetic, only this object writes state."""

import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from static_optim.backends.platform import Platform
from static_optim.program.packs import can_move, users_of_storages
from static_optim.program.settings import DeviceSettings
from static_optim.program.slots import Slot
from static_optim.runtime.store import loading, provision
from static_optim.runtime.store.aliases import Aliases
from static_optim.runtime.store.following import Follower
from static_optim.runtime.store.groups import ParamGroup
from static_optim.runtime.store.loading import Checkpoint
from static_optim.runtime.store.members import Member, Numbered, Survey, Surveyor
from static_optim.runtime.store.side_stream import SideStream
from static_optim.runtime.store.table import Cache, StateTable

IN_TWO_GROUPS = "some parameters appear in more than one parameter group"


class Store:
    """Keeps the state matched to the parameters, whatever is done to either.

    Attributes:
        groups: What `param_groups` returns. Other code may edit the list and its entries.
        state: What `state` returns. Other code may edit it too.
        is_deferred: Whether some state is still to be allocated, when it is first needed.
        side_stream: Work that may still be writing the state.
    """

    def __init__(self, surveyor: Surveyor, group_type: type[ParamGroup], cache: Cache) -> None:
        self.surveyor, self.group_type, self._cache = surveyor, group_type, cache
        self.groups: list[Any] = []
        self.replace_state({}, keeps_origin=False)
        self.is_deferred = False
        self.aliases, self.follower, self.side_stream = Aliases(), Follower(), SideStream()
        self._listed: set[int] = set()  # the ids of the groups' parameters, as last seen
        self._has_added = False  # a group, since then
        # By a plain dict's id, so that it keeps its plans if it is taken out and put back
        self._stand_ins: weakref.WeakValueDictionary[int, ParamGroup] = (
            weakref.WeakValueDictionary()
        )
        self._has_trained = False

    # Groups

    def params(self) -> Iterator[Tensor]:
        return (param for group in self.groups for param in group.params)

    @property
    def device(self) -> torch.device:
        """That of the first parameter, where the counters live."""
        return next((param.device for param in self.params()), torch.device("cpu"))

    @property
    def platform(self) -> Platform:
        return self.surveyor.platform_of(self.device)

    def replace_groups(self, groups: Any) -> None:
        self.groups = groups if isinstance(groups, list) else list(groups)
        self._pull_groups()
        self._listed = set(map(id, self.params()))

    def append_group(self, group: dict[str, Any], options: dict[str, Any]) -> ParamGroup:
        """Add a group that has been checked, with these as its fallbacks. It gets no state yet."""
        if type(group) is not self.group_type or group.fallbacks != options:
            group = self._new_stand_in(group, options)
        assert isinstance(group, ParamGroup)
        self.groups.append(group)
        self.surveyor.mixture.configure(group)
        self._listed.update(map(id, group.params))
        self._has_added = True
        return group

    def _new_stand_in(self, group: dict[str, Any], options: dict[str, Any]) -> ParamGroup:
        origin = group.origin if isinstance(group, ParamGroup) else group
        self._stand_ins[id(origin)] = stand_in = self.group_type(origin, options)
        return stand_in

    def check_added_groups(self) -> None:
        """Refuse a parameter that an edit of the lists had hidden from `holds_any`."""
        if self._has_added:
            in_each = [set(map(id, group.params)) for group in self.groups]
            if sum(map(len, in_each)) > len(set().union(*in_each)):
                raise ValueError(IN_TWO_GROUPS)
        self._has_added = False

    def holds_any(self, params: Sequence[Tensor]) -> bool:
        """Whether one of these is in a group. It takes no time by the number that are."""
        if self._listed.isdisjoint(map(id, params)):
            return False
        self.replace_groups(self.groups)  # the caller may have taken it out since
        return not self._listed.isdisjoint(map(id, params))

    def send_settings(self, groups: Numbered) -> list[DeviceSettings]:
        """Put each group's settings on all its devices. Returns those on the first of each."""
        sent = []
        with torch.inference_mode(False):
            for index, group in groups:
                _, algorithm, names, _ = self.surveyor.terms(index, group)
                devices = dict.fromkeys(p.device for p in group.params) or [torch.device("cpu")]
                copies = [group.on_device(algorithm, names, device) for device in devices]
                for device, copy in zip(devices, copies, strict=True):
                    self.surveyor.platform_of(device).place(None, [copy.vector])
                sent.append(copies[0])
        return sent

    # Catching up with what other code has done

    def pull(self) -> None:
        """Take in what has been written to the caller's own dicts, or put in the list of groups."""
        self.side_stream.join()
        self.state.pull()
        self._pull_groups()

    def _pull_groups(self) -> None:
        for index, group in enumerate(self.groups):
            if type(group) is not self.group_type:
                known = self._stand_ins.get(id(getattr(group, "origin", group)))
                if known is None:
                    known = self._new_stand_in(group, dict(getattr(group, "fallbacks", {})))
                group = self.groups[index] = known
                self.surveyor.mixture.configure(group)
            group.pull()

    def catch_up(self) -> None:
        """Take in all that other code and the model have changed, before a survey."""
        self.pull()
        self.follow()
        for extension in self.surveyor.extensions:
            extension.before_survey()

    # Replaced parameters

    def expect_replacement(self, groups: Sequence[ParamGroup]) -> None:
        """Find the modules of these parameters, if the model is likely to replace any."""
        params = [param for group in groups for param in group.params]
        platform_of = self.surveyor.platform_of
        if self.follower.knows_places or any(platform_of(p.device).may_replace(p) for p in params):
            self.follower.locate(params)
            for group in groups:
                group.holders.add(self)

    def follow_model(self, model: nn.Module) -> None:
        """Follow, from now on, whatever this model puts in the parameters' places."""
        self.catch_up()
        self.follower.add_model(model, self.groups)
        for group in self.groups:
            group.holders.add(self)
        self.follow()

    def follow_in(self, group: ParamGroup) -> None:
        """`follow`, if one of this group's parameters has been replaced."""
        if self.follower.has_change_in(group):
            self.follow()

    def follow(self, thorough: bool = True, strict: bool = False) -> bool:
        """Give each replacement the place and the state of its original. Says if there was any.

        Unless it is `thorough`, it looks further only if one parameter, taken in turn, is gone.
        """
        if not (self.follower.knows_places and self.follower.has_change(self.groups, thorough)):
            return False
        self._pull_groups()
        replacements = self.follower.replacements(self.groups, strict)
        for group in self.groups if replacements else ():
            group.params[:] = [replacements.get(param, param) for param in group.params]
        self._listed.update(map(id, replacements.values()))
        for old, new in replacements.items():
            held = self.state.pop(old, None)
            if held and not (is_lazy(new) or is_lazy(old) or old.shape == new.shape):
                message = f"A parameter now has shape {tuple(new.shape)}, and new state."
                warnings.warn(message, stacklevel=1)
            elif held and not self.state.get(new):
                self.state[new] = held
            for extension in self.surveyor.extensions:
                extension.replaced(old, new)
        return bool(replacements)

    # State

    def replace_state(self, state: dict[Any, Any], keeps_origin: bool) -> None:
        table = state if isinstance(state, StateTable) else StateTable(state)
        if table is not state and keeps_origin:
            table.origin = state
        table.caches.add(self._cache)
        self.state = table
        self._cache.clear()

    def claim_state(self) -> None:
        """Treat no tensor as supplied by the caller, as is right for a copy of an optimizer."""
        for param in [key for key in self.state if isinstance(key, Tensor)]:
            self.state.entry(param).supplied.clear()

    def forget(self, param: Tensor) -> None:
        self.state.pop(param, None)

    def survey(self, groups: Numbered | None = None) -> Survey:
        """What these groups need, or all of them. It changes nothing."""
        return self.surveyor.survey(
            enumerate(self.groups) if groups is None else groups, self.state
        )

    def provide_all(self, survey: Survey, moves: bool) -> None:
        """`provide` for a survey of all the groups, which also shows whose state is left over."""
        listed = set(self.params())
        self._listed = set(map(id, listed))
        self.follower.forget_links()
        provision.settle_unlisted(self.state, survey.members, listed)
        self.is_deferred = False
        self.provide(survey, moves, may_have_trained=True)

    def provide(self, survey: Survey, moves: bool = True, may_have_trained: bool = False) -> None:
        """Allocate the state that is missing. If it `moves`, the rest goes where it should be."""
        self.is_deferred |= any(map(is_lazy, survey.idle))
        provision.refuse_in_capture(survey.members, self.state)
        with self.platform.allocating():
            for member in survey.members:
                self._provide(member, moves)
        if may_have_trained or self._has_trained:
            algorithm_of = self.surveyor.mixture.algorithm_of
            listed = ((algorithm_of(g), param) for g in self.groups for param in g.params)
            provision.copy_shared_scalars(survey.members, self.state, listed)

    def _provide(self, member: Member, moves: bool) -> None:
        held = self.state.entry(member.param)
        platform = self.surveyor.platform_of(member.param.device)
        provision.provide(member, held, moves)
        for key, spec in member.specs.items():
            held.put(key, platform.kept(held[key], spec))
        platform.place(member.param, [held[key] for key in member.specs])

    def provide_if_deferred(self) -> None:
        """Allocate the state that has been waiting in case the model was sharded."""
        if self.is_deferred:
            self.catch_up()
            self.provide_all(self.survey(), moves=False)

    def prepare_to_zero_gradients(self, writes: bool) -> None:
        """Find the right parameters. If zeroing `writes`, wait for whatever reads the gradients."""
        if writes:
            self.side_stream.join()
        self._pull_groups()
        self.follow()
        self.provide_if_deferred()  # on XLA, state younger than the gradients costs a compile

    def begin_training(self, params: Sequence[Tensor]) -> None:
        """Mark the state of these as used. A rule is about to write it."""
        self.aliases.detach_initial()
        if any(self.state[param].is_initial() for param in params):
            for member in self.survey().members:
                provision.redo_initial_values(member, self.state[member.param])
        for param in params:
            self.state[param].mark_used()
        self._has_trained = True
        for group in () if self.follower.has_model else self.groups:
            group.holders.discard(self)

    @contextmanager
    def packing(self, slots: list[Slot]) -> Iterator[None]:
        """Mark the slots whose state a plan may move, and let state dicts follow what it moves."""
        tensors = [tensor for slot in slots for tensor in slot.state.values()]
        pairs = self.aliases.of(tensors)
        users = users_of_storages([*tensors, *(alias for alias, _ in pairs)])
        for slot in slots:
            own = {key: x for key, x in slot.state.items() if key not in slot.borrowed}
            # Whoever asks for `packed=True` has asked for the tensors that they supply to move.
            supplied = set() if self.surveyor.options.packed else self.state[slot.param].supplied
            slot.is_movable = supplied.isdisjoint(own) and all(
                can_move(x, users) for x in own.values()
            )
        yield
        for alias, live in pairs:
            if not self.aliases.is_of(alias, live):
                alias.data = live

    def load(self, checkpoint: Checkpoint, counters: dict[str, Tensor]) -> None:
        """Copy a checked checkpoint into the groups, the state and these counters."""
        with self.platform.allocating():
            writes = [(counter, checkpoint.counters[name]) for name, counter in counters.items()]
            writes += loading.copy_settings(self.groups, checkpoint.groups)
            loading.copy_state(checkpoint, self.state, writes, self.aliases)
        for group in self.groups:
            self.surveyor.mixture.configure(group)
        self._has_trained = True
