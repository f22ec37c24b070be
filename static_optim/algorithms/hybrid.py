"""Several algorithms as one optimizer. The defaults are DeepSeek V4.1's (arXiv 2609.19969)."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from static_optim.algorithms.mixing import Algorithms, HybridGroup
from static_optim.algorithms.routing import EMBEDDINGS, MATRICES, OTHERS, Route, Routing, as_model
from static_optim.algorithms.splitting import Splitter, name_of, split_choice
from static_optim.authoring import *
from static_optim.curvature.attachment import ModelOptimizer
from static_optim.rules.algorithm import (
    Algorithm,
    direction_of,
    finishers_of,
    follows_direction,
    parts_of,
)
from static_optim.rules.direction import MASKS
from static_optim.rules.ranges import check_flag, checked_number
from static_optim.runtime.plugins import Plugins


class Hybrid(ModelOptimizer):
    """An algorithm for embeddings and the head, one for other matrices, and one for the rest.

    Each group names its `"algorithm"` and holds that algorithm's settings. The default three take
    steps of about the same size per element, so one learning rate serves.
    `print(optimizer.routing())` shows what went where.

    Args:
        model: The model, or a list of a pipeline's stages; or parameters or groups, followed by
            `attach(model)`; or groups that name their `"algorithm"`.
        weight_decay: For each algorithm that has one. Biases and gains get none unless their
            group asks.
        embeddings, matrices, others: An algorithm's name or class, or `{that: its arguments}`.
            Among those, `state_dtype`, `compensate` and `ema` hold for that role alone.
        sinkhorn, muon, adamw: Arguments for that algorithm alone, such as `{"lr": 3e-4}`.
            Under a schedule, an algorithm's own rate or decay keeps its ratio to Hybrid's.
        rates: A rate of their own for `"matrices"`, `"embedding"`, `"head"` or `"gains"`, which are
            all the rest. It comes before an algorithm's, and keeps its ratio likewise.
        routing: Globs of parameter names, each with the algorithm that its matches must get.
            `"routers"`, `"adapters"`, `"position_biases"`, `"decay_rates"` and `"stacked_linears"`
            match by kind.

    >>> import torch, static_optim
    >>> model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4))
    >>> optimizer = static_optim.Hybrid(model, lr=3e-3, matrices="normuon")
    >>> [route.algorithm for route in optimizer.routing()]
    ['sinkhorn', 'normuon', 'adamw']
    """

    ranges = {"lr": NON_NEGATIVE, "weight_decay": NON_NEGATIVE}

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module] | ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        *,
        embeddings: Any = "sinkhorn",
        matrices: Any = "muon",
        others: Any = "adamw",
        sinkhorn: dict[str, Any] | None = None,
        muon: dict[str, Any] | None = None,
        adamw: dict[str, Any] | None = None,
        rates: dict[str, Any] | None = None,
        routing: dict[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        for part in (part for part in parts_of(type(self)) if part.defaults):
            raise TypeError(f"{part.__name__} has settings: wrap a role's algorithm, not Hybrid")
        shared = dict(lr=lr, weight_decay=weight_decay, maximize=options.get("maximize", False))
        masks: dict[str, Any] = {key: options.pop(key, False) for key in MASKS}  # type: ignore[misc]
        for key, value in masks.items():
            check_flag(key, value)
        algorithms = Algorithms(shared, [key for key in masks if masks[key]])
        for name, block in dict(sinkhorn=sinkhorn, muon=muon, adamw=adamw).items():
            if block:
                algorithms.enlist(name, block)
        self._splitter = splitter = Splitter(algorithms)
        splitter.choose({EMBEDDINGS: embeddings, MATRICES: matrices, OTHERS: others}, routing or {})
        splitter.give_rates({} if rates is None else rates)
        given = as_model(model)
        params = splitter.groups_for(given) if isinstance(given, nn.Module) else given
        # OneCycleLR and CyclicLR look in the defaults for what to cycle.
        momentum = algorithms.settings[name_of(splitter.roles[MATRICES])].get("momentum", 0.95)
        super().__init__(params, shared | dict(momentum=momentum), **options)
        self.defaults.update(dict.fromkeys(algorithms.masks, True))
        if isinstance(given, nn.Module) and self._curvature.watched():
            self._curvature.attach(given, None)

    def _plug_in(self, plugins: Plugins) -> None:
        super()._plug_in(plugins)
        plugins.mixture = algorithms = self._splitter.algorithms
        plugins.group_bases += (HybridGroup,)
        subclasses = type(self).__mro__[: type(self).__mro__.index(Hybrid)]
        wraps = any({"declare", "direction", "rule"} & vars(each).keys() for each in subclasses)
        algorithms.wrapper = type(self) if wraps else None

    # A subclass may wrap these two. `"algorithm"` is then the class that the parameter has.

    @staticmethod
    def declare(param: Tensor, group: Group) -> dict[str, State]:
        return group["algorithm"].declare(param, group)

    @staticmethod
    def direction(param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Direction:
        return direction_of(_algorithm_in(hp), param, grad, state, hp)

    @classmethod
    def rule(cls, param: Tensor, grad: Tensor, state: Tensors, hp: Hyperparameters) -> Update:
        algorithm = _algorithm_in(hp)
        if cls.direction is Hybrid.direction:
            return algorithm.rule(param, grad, state, hp)
        is_usual = getattr(algorithm.rule, "__func__", None) is vars(Algorithm)["rule"].__func__
        if follows_direction(algorithm) and (finishers_of(algorithm) or not is_usual):
            raise TypeError(f"wrap {algorithm.__name__} itself, and give the result to Hybrid")
        return super().rule(param, grad, state, hp)

    # Groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. If it names no algorithm and holds matrices, call `attach` afterwards."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, got {type(param_group).__name__}")
        count, algorithms = len(self.param_groups), self._splitter.algorithms
        group = _with_names(param_group, count)
        if "algorithm" in group:
            name = algorithms.enlist(*split_choice(group["algorithm"]), group)
            super().add_param_group(group | {"algorithm": name})
            return
        parts = self._splitter.split(group)
        try:
            for part in parts.values():
                super().add_param_group(part)
        except (TypeError, ValueError):
            del self.param_groups[count:]
            raise
        if len(parts) > 1:
            algorithms.unrouted.append({part: count + index for index, part in enumerate(parts)})

    def attach(
        self,
        model: nn.Module | Sequence[nn.Module],
        process_group: "dist.ProcessGroup | None" = None,
        *,
        gradient_scale: float = 1.0,
        keep_empty_groups: bool | None = None,
    ) -> None:
        """Route the parameters whose groups named no algorithm, and hook layers if one needs it.

        They move between groups that already exist, so a scheduler may have been built before.

        Args:
            process_group, gradient_scale: As for `KFAC.attach`.
            keep_empty_groups: Whether those that get no parameter stay. By default they do only if
                a scheduler counts on them, since `torch.distributed.checkpoint` cannot load them.
        """
        check_flag("keep_empty_groups", keep_empty_groups)
        checked_number("gradient_scale", gradient_scale, POSITIVE)
        store, splitter, whole = self._engine.store, self._splitter, as_model(model)
        store.catch_up()
        assignments = splitter.assign(whole)
        routed = splitter.route(store.groups, assignments)
        for index, group in enumerate(store.groups):
            if index in routed:
                for param in set(routed[index]["params"]) - set(group.params):
                    store.forget(param)  # its state was another algorithm's
                group.update({key: v for key, v in routed[index].items() if v is not group[key]})
                splitter.reasons |= {
                    assignments[p].name: assignments[p].reason for p in group.params
                }
            else:
                named = zip(group["param_names"], group.params, strict=True)
                group["param_names"] = [
                    assignments[p].name if p in assignments else n for n, p in named
                ]
        splitter.algorithms.unrouted.clear()
        if keep_empty_groups is None:
            keep_empty_groups = store.platform.has_scheduler(store.groups)
        if not keep_empty_groups:
            splitter.algorithms.retire(store.groups, [i for i in routed if not routed[i]["params"]])
        self._engine.admit_all()
        if self._curvature.watched():
            self._curvature.attach(whole, process_group, gradient_scale)

    def routing(self) -> Routing:
        """Each parameter's algorithm and group, and the reason. It prints as a table."""
        self._splitter.algorithms.check_ready()
        reasons = self._splitter.reasons
        return Routing(
            Route(name, tuple(p.shape), group["algorithm"], index, reasons.get(name, "given"))
            for index, group in enumerate(self.param_groups)
            for name, p in zip(group["param_names"], group["params"], strict=True)
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | self._splitter.pickled()

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_settings" in state:
            splitter = Splitter.unpickled(state)
            self._splitter = vars(self).get("_splitter", splitter)  # an engine keeps its mixture
        super().__setstate__(state)


def _algorithm_in(hp: Hyperparameters) -> type[Algorithm]:
    if "algorithm" not in hp:
        raise TypeError(
            "Hybrid's rule is that of each group's algorithm: subclass or wrap() Hybrid"
        )
    return hp["algorithm"]


def _with_names(group: dict[str, Any], index: int) -> dict[str, Any]:
    """The group with its parameters in a list, and a name for each: torch wants all or none."""
    params = group["params"]
    if isinstance(params, set):
        raise TypeError("the order of a set changes between runs: give the parameters as a list")
    entries = [params] if isinstance(params, Tensor) else list(params)
    names = group.get("param_names") or [f"{index}.{place}" for place in range(len(entries))]
    pairs = [e if isinstance(e, tuple) else (n, e) for n, e in zip(names, entries, strict=True)]
    if strangers := [type(param).__name__ for _, param in pairs if not isinstance(param, Tensor)]:
        raise TypeError(f"Hybrid can only optimize tensors, got {strangers[0]}")
    return group | dict(params=[p for _, p in pairs], param_names=[name for name, _ in pairs])
