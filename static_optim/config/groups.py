"""Splits a model's parameters into groups as ModelZoo does: by tags, decay and lr scale."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from static_optim.config.node import Node

_NORMS = (
    *(nn.LayerNorm, nn.GroupNorm, nn.SyncBatchNorm),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
_DEFAULT_LR_ADJUSTMENT_GROUPS = {
    "embedding": ["*embedding*weight"],
    "decoder_kernel": ["*decoder*dense*weight", "*decoder*linear*weight"],
}


@dataclass(frozen=True)
class Grouping:
    """What a config says about parameter groups."""

    globs: Mapping[str, Sequence[Node]]
    """For each tag, the globs that select its parameters."""
    lr_scales: Mapping[str, Node]
    """The entries of `adjust_learning_rate`."""

    @classmethod
    def read(cls, optimizer: Node) -> "Grouping":
        globs: dict[str, list[Node]] = {}
        for entry in filters.items() if (filters := optimizer.get("params")) else []:
            entry.fields(("params", "tag"))
            tag = entry.get("tag") or entry.fail("it needs 'tag'")
            patterns = entry.get("params")
            if not patterns or not patterns.read(tuple[str, ...]):
                entry.fail("it needs 'params', a glob or a list of globs")
            globs.setdefault(tag.read(str), []).extend(patterns.items())

        scales = optimizer.get("adjust_learning_rate")
        lr_scales = scales.entries() if scales else {}
        for scale in lr_scales.values():
            if scale.read(float) < 0:
                scale.fail(f"a scale must be at least 0, got {scale.value}")
        return cls(globs, lr_scales)

    def split(self, model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
        """The groups, in ModelZoo's order, so that its checkpoints line up with them."""
        params = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not params:
            raise ValueError("the model has no parameter that requires a gradient")
        exempt = _exempt_from_decay(model)
        scales = self._scales(model)

        groups = []
        for tags, tagged in self._by_tags(list(params)).items():
            for decayed in (True, False):
                names = [name for name in tagged if (name not in exempt) == decayed]
                for scale in dict.fromkeys([*scales.values(), 1.0]):
                    members = [params[name] for name in names if scales.get(name, 1.0) == scale]
                    group = {"params": members, "weight_decay": weight_decay if decayed else 0.0}
                    if tags:
                        group["tags"] = list(tags)
                    if scales:
                        group["adjust_learning_rate"] = scale
                    # A plain config always has its two groups, even if one is empty.
                    if members or not (self.globs or scales):
                        groups.append(group)
        return groups

    def _by_tags(self, names: list[str]) -> dict[tuple[str, ...], list[str]]:
        tagged: dict[str, set[str]] = {tag: set() for tag in self.globs}
        for tag, globs in self.globs.items():
            for glob in globs:
                # ModelZoo anchors these globs at the end of the name only.
                matches = [name for name in names if fnmatchcase(name, f"*{glob.value}")]
                if not matches:
                    glob.fail(f"{glob.value!r} matches no trainable parameter, such as {names[0]}")
                tagged[tag].update(matches)

        by_tags: dict[tuple[str, ...], list[str]] = {}
        for name in names:
            by_tags.setdefault(tuple(tag for tag in tagged if name in tagged[tag]), []).append(name)
        return by_tags

    def _scales(self, model: nn.Module) -> dict[str, float]:
        """The scale of each parameter that has one other than 1."""
        known = getattr(model, "lr_adjustment_groups", _DEFAULT_LR_ADJUSTMENT_GROUPS)
        given = {node.choose(key, known, "group"): node for key, node in self.lr_scales.items()}
        names = [name for name, _ in model.named_parameters()]

        scales: dict[str, float] = {}
        for key, group in known.items():
            # A ModelZoo model has an LRAdjustmentGroup here; any other may have plain globs.
            globs = getattr(group, "param_filter_patterns", group)
            globs = [globs] if isinstance(globs, str) else globs
            scale = given[key].read(float) if key in given else getattr(group, "scale", 1.0)
            matches = [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]
            if key in given and not matches:
                given[key].fail(f"{globs} match no parameter; set model.lr_adjustment_groups")
            if scale == 1:
                continue
            # ModelZoo also takes names that contain a match, such as those of weight norm.
            for name in (name for name in names if any(match in name for match in matches)):
                if scales.setdefault(name, scale) != scale:
                    raise ValueError(f"{name} is in two lr adjustment groups with different scales")
        return scales


def _exempt_from_decay(model: nn.Module) -> set[str]:
    """ModelZoo's rule: any name that contains "bias" or the name of a normalisation layer."""
    marks = ["bias"] + [
        name
        for name, module in model.named_modules()
        if isinstance(module, _NORMS) or type(module).__name__.endswith("RMSNorm")
    ]
    return {name for name, _ in model.named_parameters() if any(mark in name for mark in marks)}
