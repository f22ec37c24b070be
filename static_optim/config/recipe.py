"""A config resolved to an optimizer and its schedules, and `from_config`, which builds them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from torch import nn

from static_optim.algorithms import Hybrid
from static_optim.algorithms.mup import convert_adams_scales
from static_optim.config.groups import Grouping
from static_optim.config.layout import Blocks, find_blocks
from static_optim.config.node import Node, nearest
from static_optim.config.optimizers import default_lr, defaults_of, read_optimizer
from static_optim.config.schedulers import Scheduled, read_legacy_learning_rate, read_scheduler
from static_optim.rules.widths import ADAMS_SCALE
from static_optim.runtime.optimizer import Optimizer
from static_optim.schedules import Curve, ScalePerParam, Scheduler
from static_optim.schedules.scheduler import Schedule, select

Config = str | os.PathLike[str] | Mapping[str, Any]


def from_config(
    config: Config, model: nn.Module, *, phase: int | None = None
) -> tuple[Optimizer, Scheduler]:
    """Builds the optimizer and scheduler that Cerebras ModelZoo would, on the model's device.

    Args:
        config: A YAML file or a dict: a whole trainer config, or just its `optimizer`,
            `schedulers` and `precision` blocks, or the legacy form with `optimizer_type`.
        model: Its parameters' names decide their groups.
        phase: Which trainer to read, from 0, in a config that lists several.

    Returns:
        The optimizer, and one scheduler for all the config's schedules, even if it has none.

    Raises:
        ConfigError: With the path of the key at fault.

    >>> import torch, static_optim
    >>> optimizer, _ = static_optim.from_config({"Lion": {"lr": "3e-4"}}, torch.nn.Linear(4, 2))
    >>> optimizer.param_groups[0]["lr"]
    0.0003
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, for its names; got {type(model).__name__}")
    return Recipe.read(config, phase).build(model)


@dataclass(frozen=True)
class Recipe:
    """All that can be known of a config without a model."""

    name: str
    optimizer: type[Optimizer]
    arguments: dict[str, Any]
    grouping: Grouping
    schedules: list[Scheduled]
    node: Node
    mup_bases: list[Node]

    @classmethod
    def read(cls, config: Config, phase: int | None = None) -> "Recipe":
        if isinstance(config, str | os.PathLike):
            from static_optim.config.loading import load

            config = load(config)
        blocks = find_blocks(Node(config), phase)
        name, optimizer, arguments = read_optimizer(blocks.name, blocks.arguments)
        arguments |= _clipping(blocks, arguments)
        grouping = Grouping.read(blocks.arguments)

        schedules = [read_scheduler(node) for node in blocks.schedulers]
        # A legacy rate that is one number is in `arguments` too, and yields to any scheduler.
        if blocks.legacy_learning_rate and not (schedules and "lr" in arguments):
            schedules.append(read_legacy_learning_rate(blocks.legacy_learning_rate))
        if name == "Rprop":
            schedules = [one for one in schedules if not _ignored_by_rprop(one, arguments)]
        if name == "Adam":
            arguments |= _adam_decay(schedules, arguments)

        recipe = cls(
            name, optimizer, arguments, grouping, schedules, blocks.arguments, blocks.mup_bases
        )
        recipe._check_schedules()
        recipe._warn_of_idle_settings()
        return recipe

    def settings(self) -> dict[str, Any]:
        """Every argument for the constructor, given or not."""
        lr = default_lr(self.name, self.optimizer)
        return defaults_of(self.optimizer) | {"lr": lr} | self.arguments

    def build(self, model: nn.Module) -> tuple[Optimizer, Scheduler]:
        settings = self.settings()
        decay = settings.get("weight_decay", 0.0)
        with self.node.blame():
            groups = self.grouping.split(model, decay)
            if self.name == "Adam":
                # Cerebras's Adam overrides the groups, so there biases and norms decay too.
                groups = [group | {"weight_decay": decay} for group in groups]
            lr, weight_decay = self._schedule("lr", groups), self._schedule("weight_decay", groups)
            optimizer = self.optimizer(groups, **settings)
            scheduler = Scheduler(optimizer, lr or None, weight_decay or None)
            if isinstance(optimizer, Hybrid):  # our scheduler keeps nothing for each group
                optimizer.attach(model, keep_empty_groups=False)
            elif hasattr(optimizer, "attach"):
                optimizer.attach(model)
            convert_adams_scales(optimizer, model)
            scheduler.step(0)  # again, now that the groups have their own scales
        if self.mup_bases and not any(ADAMS_SCALE in group for group in groups):
            self.mup_bases[0].warn(
                "muP is not applied, since only ModelZoo's models derive their rates from this. "
                "Scale the hidden matrices by the optimizer's adjust_learning_rate, as in "
                "{decoder_kernel: base width / width}, or use static_optim.mup_groups"
            )
        if "lr" not in self.arguments and any(select(lr, group) is None for group in groups):
            self.node.warn(f"some parameters have no lr, so they get the default, {settings['lr']}")
        return optimizer, scheduler

    def _schedule(self, key: str, groups: list[dict[str, Any]]) -> Schedule:
        scaled = key == "lr" and any(ADAMS_SCALE in group for group in groups)
        by_tag: dict[str | None, Curve] = {}
        for one in (one for one in self.schedules if one.key == key):
            wrap = scaled and not isinstance(one.curve, ScalePerParam)
            curve = ScalePerParam(one.curve) if wrap else one.curve
            if one.tags is None:
                return curve
            by_tag |= dict.fromkeys(one.tags, curve)
        return by_tag

    def _check_schedules(self) -> None:
        for one in self.schedules:
            for tag in filter(None, one.tags or ()):
                if tag not in self.grouping.globs:
                    close = nearest(tag, self.grouping.globs)
                    hint = f"the nearest is {close!r}" if close else "it defines none"
                    one.node.fail(f"the optimizer has no tag {tag!r}; {hint}")
            if one.key not in self.settings():
                one.node.fail(f"{self.name} has no {one.key} to schedule")
        for first, second in combinations(self.schedules, 2):
            shared = not first.tags or not second.tags or set(first.tags) & set(second.tags)
            if first.key == second.key and shared:
                second.node.fail(
                    f"it sets {first.key} for the same groups as {first.node.path}; "
                    "to run them in turn, list them in a SequentialLR or SequentialWD"
                )

    def _warn_of_idle_settings(self) -> None:
        lr_is_scheduled = any(one.key == "lr" for one in self.schedules)
        if not (lr_is_scheduled or any(type(one.curve) is ScalePerParam for one in self.schedules)):
            for scale in self.grouping.lr_scales.values():
                scale.warn("ignored, as in ModelZoo, because there is no lr scheduler to scale")
        # Hybrid takes a block of settings for each of its algorithms.
        for name, value in self.arguments.items():
            block = self.node.get(name) if isinstance(value, dict) else None
            lr = block and (block if name == "rates" else block.get("lr"))
            if lr and lr_is_scheduled and "lr" not in self.arguments:
                lr.warn(
                    "the schedule keeps it in proportion to the optimizer's own lr, which is not "
                    f"given and so is {self.settings()['lr']}"
                )


def _clipping(blocks: Blocks, arguments: Mapping[str, Any]) -> dict[str, float]:
    if by_value := blocks.max_gradient_value:
        by_value.fail("remove this key, and call torch.nn.utils.clip_grad_value_ before each step")
    if not (by_norm := blocks.max_gradient_norm):
        return {}
    if arguments.get("max_grad_norm") is not None:
        by_norm.fail("the optimizer's block sets max_grad_norm too")
    if (limit := by_norm.read(float)) <= 0:
        by_norm.fail(f"expected a number greater than 0, got {limit}")
    return {"max_grad_norm": limit}


def _ignored_by_rprop(one: Scheduled, arguments: Mapping[str, Any]) -> bool:
    """Cerebras's Rprop reads `lr` before any scheduler can set it. Ours would read it after."""
    if one.key == "lr" and one.curve(0) != arguments.get("lr"):
        one.node.warn("ignored, as in ModelZoo: Rprop starts from the lr in its own block")
    return one.key == "lr"


def _adam_decay(schedules: list[Scheduled], arguments: Mapping[str, Any]) -> dict[str, bool]:
    """Cerebras's Adam adds a fixed weight decay to the gradient, but decouples a scheduled one."""
    for one in schedules:
        if one.key == "weight_decay":
            if arguments["weight_decay"]:
                one.node.fail("Adam takes a weight_decay or a schedule for it, not both; see AdamW")
            return {"decoupled_weight_decay": True}
    return {}
