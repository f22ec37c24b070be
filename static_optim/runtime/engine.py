"""The engine behind every optimizer: the order of the work, and nothing of any one algorithm."""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy

from static_optim.backends.dtensor import stages
from static_optim.backends.dtensor.layout import Axis
from static_optim.backends.dtensor.sharing import replicas_of, require_alike
from static_optim.options import (
    ADJUSTABLE,
    CLIP,
    COMMON,
    DEFAULTS,
    FIXED,
    IN_GROUPS,
    Configuration,
    is_same,
)
from static_optim.program.settings import DeviceSettings
from static_optim.program.slots import Control, Gradients, Slot
from static_optim.runtime import control, statistics
from static_optim.runtime.bridge import Bridge
from static_optim.runtime.counters import Counters
from static_optim.runtime.planning import refusals
from static_optim.runtime.planning.cache import Plans
from static_optim.runtime.planning.jobs import STEP_JOB, Job
from static_optim.runtime.planning.plan import Blueprint, Plan, clear_gradients
from static_optim.runtime.plugins import Plugins
from static_optim.runtime.store.groups import ParamGroup, normalised
from static_optim.runtime.store.loading import Checkpoint
from static_optim.runtime.store.members import Member, Survey, Surveyor
from static_optim.runtime.store.store import IN_TWO_GROUPS, Store
from static_optim.runtime.store.wrappers import TORCH_ZERO

Defaults = Callable[[], dict[str, Any]]  # gives the optimizer's `defaults`


class Engine:
    """Takes an optimizer's groups through admission, planning, steps and loads.

    It holds no reference to its optimizer, so both are freed as soon as that is dropped.
    """

    counters: Counters  # from `start` on

    def __init__(self, options: Configuration, plugins: Plugins, defaults: Defaults) -> None:
        self._defaults = defaults
        self._defaults_seen: list[Any] = []
        self.mixture, self.extensions = plugins.mixture, plugins.extensions
        self.surveyor = Surveyor(options, self.mixture, self.extensions, plugins.platform_of)
        self.plans = Plans([statistics.RECORD, *(job for x in self.extensions for job in x.jobs)])
        self.store = Store(self.surveyor, plugins.group_type, self.plans)
        self.bridge = Bridge(self)
        self.has_started, self.is_packed = False, False
        self.swaps = 0  # how many `averaged()` contexts are open
        self._platform = plugins.platform_of(torch.device("cpu"))
        self._sharing_group: Any = None  # the process group that shares matrix work
        self.stages: Axis | None = None  # the ranks that hold the rest of the model

    # Admitting groups

    def take_options_from_groups(self, keywords: Container[str]) -> None:
        """Adopt the groups' common options, unless the constructor's `keywords` contradict them."""
        given = self.surveyor.options
        common = self.surveyor.common_options(enumerate(self.store.groups))
        brought = common.differences(given, COMMON)
        for name in (name for name in brought if name in keywords):
            raise ValueError(
                f"{name} is {getattr(given, name)!r}, but the groups have {brought[name]!r}: "
                "give it in one place"
            )
        self.surveyor.options = replace(given, **brought)

    def start(self, counters: Mapping[str, Tensor]) -> None:
        """End construction, now that the groups are all there. A copy has `counters`."""
        options = self.surveyor.options
        self.counters = Counters(options, counters)
        self.has_started, self.is_packed = True, options.packed
        self._defaults().update(options.differences(DEFAULTS) | self._defaults())
        self._check_defaults(options)
        self.admit_all()

    def add_group(self, given: dict[str, Any]) -> None:
        """Check a group, fill in its defaults and add it. A refusal leaves `given` as it was."""
        store, index = self.store, len(self.store.groups)
        defaults, options = self._defaults_for(given)
        filled = normalised(
            getattr(given, "origin", given), defaults, store.groups[0] if index else None
        )
        if store.holds_any(filled["params"]):
            raise ValueError(IN_TWO_GROUPS)
        self.surveyor.given_shapes.update(p.shape for p in filled["params"] if not is_lazy(p))
        trial = [(index, store.group_type(filled, options))]
        self.surveyor.check_settings(trial)
        survey = None
        if self.has_started:
            self._options_in_force([*enumerate(store.groups[:1]), *trial])
            self._check_rules((survey := store.survey(trial)).members)
        given.update(filled)
        added = store.append_group(given, options)
        if survey is not None:
            self._admit([(index, added)], survey)

    def _defaults_for(self, group: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings and the options that a new group gets, if it has none of its own."""
        defaults, own = dict(self.mixture.defaults_of(group)), self.mixture.settings_of(group)
        for extension in self.extensions:
            defaults |= extension.group_defaults()
        given = self._defaults() | defaults
        options = getattr(group, "fallbacks", {}) | {k: given[k] for k in IN_GROUPS if k in given}
        if self.has_started and self.store.groups:  # the clip may have changed since
            first = self.store.groups[0]
            options |= {key: first[key] for key in ADJUSTABLE if key in first}
        settings = {key: x for key, x in defaults.items() if key in own or key not in IN_GROUPS}
        return settings, {key: value for key, value in options.items() if key not in own}

    def admit_all(self) -> None:
        """Check the groups and give them their state, once they are built, loaded or routed."""
        self.store.catch_up()
        self.surveyor.check_settings(groups := list(enumerate(self.store.groups)))
        self._check_rules((survey := self.store.survey()).members)
        self._admit(groups, survey)

    def _admit(self, groups: list[tuple[int, ParamGroup]], survey: Survey) -> None:
        store, params = self.store, [param for _, group in groups for param in group.params]
        store.expect_replacement([group for _, group in groups])
        self._place_counters()
        store.send_settings(groups)
        self._send_clip(self.surveyor.common_options(enumerate(store.groups[:1])))
        platform = self.surveyor.platform_of(params[0].device) if params else self._platform
        is_whole = len(groups) == len(store.groups)
        is_sharded = any(member.sharder for member in survey.members)
        if is_whole and self.surveyor.options.backend == "triton":
            self.replan()
            self.plans.current.schedules()  # refuses a kernel that does not compile
        elif not is_sharded and platform.may_shard_later(params):
            store.is_deferred = True  # a shard of the state may be all that this rank needs
        elif is_whole and self.is_packed:
            self.replan()
        else:
            store.provide(survey)
        for extension in self.extensions:
            extension.admitted()

    def _check_rules(self, members: list[Member]) -> None:
        for member in filter(refusals.are_possible, members):
            refusals.check(member, self.surveyor.trial_slot(member, self.store.state))

    def _options_in_force(self, groups: Any) -> Configuration:
        options = self.surveyor.common_options(groups)
        for name in options.differences(self.surveyor.options, FIXED):
            raise ValueError(f"{name} cannot change once the optimizer is built: build a new one")
        return options

    def _place_counters(self) -> None:
        self._platform = self.store.platform
        self.counters.place(self.store.device, self._platform)

    # Planning

    def prepare(self) -> tuple[Plan, Gradients]:
        """The plan that serves the groups as they are now, and their gradients."""
        store = self.store
        self.mixture.check_ready()
        store.pull()
        gradients = self.plans.find(store.groups)
        # A parameter that the model has replaced gets no gradient, so that calls for a close look.
        if store.follower.knows_places:
            is_suspect = gradients is None or not gradients.regular or store.follower.has_model
            gradients = None if store.follow(thorough=is_suspect, strict=True) else gradients
        if gradients is None or not self._do_options_hold():
            self.replan()
            gradients = self.plans.find(store.groups)
        for extension in self.extensions:
            extension.prepared()
        assert gradients is not None
        return self.plans.current, gradients

    def _do_options_hold(self) -> bool:
        """Check what changes without outdating a plan: the clip's value, and `defaults`."""
        if not all(map(is_, map(self._defaults().get, COMMON), self._defaults_seen)):
            return False
        plan, built = self.plans.current, self.surveyor.options.max_grad_norm
        if plan.clip is None or len(plan.groups) == 1:
            return True
        first, *others = [g.origin.get(CLIP, g.fallbacks.get(CLIP, built)) for g in plan.groups]
        return all(other is first or is_same(first, other) for other in others)

    def _check_defaults(self, options: Configuration) -> None:
        """Refuse a common option that has been written to `defaults` alone."""
        values = list(map(self._defaults().get, COMMON))
        own = self.mixture.settings_of(self.store.groups[0]) if self.store.groups else ()
        for key, value, seen in zip(COMMON, values, self._defaults_seen, strict=False):
            is_new = value is not seen and key in self._defaults() and key not in own
            if is_new and not is_same(value, getattr(options, key)):
                raise ValueError(f"{key} has changed in defaults alone: write it to every group")
        self._defaults_seen = values

    def replan(self) -> None:
        """Check everything, make the state fit the parameters as they are, and plan for them."""
        store, surveyor = self.store, self.surveyor
        store.catch_up()
        surveyor.check_settings(groups := list(enumerate(store.groups)))
        options, survey = self._options_in_force(groups), store.survey()
        self._check_defaults(options)
        store.check_added_groups()
        store.provide_all(survey, moves=True)
        self._place_counters()
        self.counters.set_measuring(options.measures_norm)
        with torch.inference_mode(False):
            settings, clip = store.send_settings(groups), self._send_clip(options)
            slots = [self._slot_for(member) for member in survey.members]
            outdate = [each.planning(slots, self.counters.clock) for each in self.extensions]
        if any(outdate):
            self.plans.clear()
        with store.packing(slots):
            blueprint = Blueprint(
                store.groups, settings, clip, slots, survey.idle, options, self.stages
            )
            self.plans.add(blueprint, len(store.state))

    def _send_clip(self, options: Configuration) -> DeviceSettings | None:
        """Put the clip on the device, which a step that is being captured could not do."""
        if options.max_grad_norm is None or not self.store.groups:
            return None
        with torch.inference_mode(False):
            clip = self.store.groups[0].clip_on_device(options.max_grad_norm, self.store.device)
        self._platform.place(None, [clip.vector])
        return clip

    def _slot_for(self, member: Member) -> Slot:
        slot = self.surveyor.slot(member, self.store.state[member.param], self.store.state)
        refusals.check(member, slot)
        slot.stages = self.stages
        if self._sharing_group is not None:
            try:
                slot.replicas = replicas_of(member.param, self._sharing_group)
            except ValueError as error:
                raise member.refusal(error) from None
        return slot

    def share_matrix_work(self, process_group: Any) -> None:
        self.store.catch_up()
        if process_group is not None:
            require_alike(list(self.store.params()), process_group)
        before, self._sharing_group = self._sharing_group, process_group
        self.plans.clear()
        try:
            self.replan()
        except ValueError:
            self._sharing_group = before
            raise

    def span_ranks(self, process_group: Any) -> None:
        slots = self.prepare()[0].slots
        self.stages = process_group and stages.axis_of(process_group, slots, self.store.device)
        self.plans.clear()

    def prepare_to_write(self) -> tuple[Plan, Gradients]:
        """`prepare`, for a rule that is about to change the state."""
        if self.swaps:
            raise RuntimeError("the weights are averages now: step outside `with averaged():`")
        plan, gradients = self.prepare()
        for extension in self.extensions:
            extension.check_step(plan.groups)
        plan.shardings = self._platform.follow_shardings(plan.slots, plan.shardings)
        if not plan.has_run:
            if self.surveyor.wrapper == TORCH_ZERO and self.stages is None:
                refusals.check_part_of_model(plan.slots, plan.measures_norm)
            self.store.begin_training(plan.params)
            statistics.measure_weights(plan.slots if plan.has_statistics else [])
            plan.has_run = True
        return plan, gradients

    # Stepping. Compiled code traces these methods, and reaches those above through the bridge.

    def begin(self, job: Job = STEP_JOB) -> tuple[Plan, Gradients]:
        """The plan and the gradients for a job."""
        if not is_dynamo_compiling():
            return self.prepare_to_write()
        self.bridge.add_job(job.name)
        self.bridge.prepare_to_write()
        self.bridge.watch_packs()
        plan = self.plans.current
        return plan, plan.traced_gradients(self.is_packed and self.bridge.are_weights_touched())

    def step(self, scaling: control.LossScale) -> None:
        plan, gradients = self.begin()
        if not gradients.regular and all([grad is None for grad in gradients.tensors]):  # noqa: C419
            self.bridge.report_idle_step()
        counters, platform = self.counters, self._platform
        with platform.stepping():
            if plan.has_statistics:
                statistics.clear_idle(plan, gradients)
            decided = platform.amended(control.decide(plan, gradients, counters, scaling))
            if plan.has_statistics and decided.skip is not None:
                if not plan.measures_norm:  # a loss scaler may skip the sweep that records them
                    statistics.record_gradients(plan, gradients, decided)
                platform.exempt_from_rollback(plan.slots, statistics.OF_THIS_STEP)
            counters.clock.begin_step(decided.skip)
            self._update(0, plan, gradients, decided)
            counters.count_step(decided.skip)
            counters.clock.end_step(decided.skip)

    def _update(self, first: int, plan: Plan, gradients: Gradients, decided: Control) -> None:
        """Apply the rule, inside each extension from the `first` on."""
        if first == len(self.extensions):
            plan.apply(gradients, decided)
        else:
            self.extensions[first].update(
                lambda: self._update(first + 1, plan, gradients, decided), plan, gradients, decided
            )

    def plan_to_read(self) -> Plan:
        """The plan, for code that may be traced and that only reads state."""
        if not is_dynamo_compiling():
            return self.prepare()[0]
        self.bridge.prepare_to_read()
        self.bridge.watch_packs()
        return self.plans.current

    def zero_grad(self, set_to_none: bool) -> None:
        is_traced = is_dynamo_compiling()
        if is_traced:
            self.bridge.prepare_to_read()
        else:
            self.store.prepare_to_zero_gradients(writes=self.is_packed or not set_to_none)
        # If the plan is out of date, the next step adopts whatever gradients it finds.
        if self.is_packed and (is_traced or self.plans.find(self.store.groups)):
            self.plans.current.zero_grad(
                set_to_none, is_traced and self.bridge.are_weights_touched()
            )
        else:
            for group in self.plans.current.origins if is_traced else self.store.groups:
                clear_gradients(group["params"], set_to_none)
        for extension in self.extensions:
            extension.zero_grad()

    # Loading

    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Raise `ValueError` if the rules could not run under the saved settings."""
        members = [entry.member for entry in checkpoint.entries.values()]
        self._check_rules([member for member in members if member.param.requires_grad])

    def load(self, checkpoint: Checkpoint) -> None:
        self.plans.clear()
        self._place_counters()
        self.store.load(checkpoint, self.counters.saved())
        self.counters.restart_clock(checkpoint.counters)
        self.admit_all()
        for extension in self.extensions:
            extension.loaded()
