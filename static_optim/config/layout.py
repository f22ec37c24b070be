"""Finds the optimizer, its schedulers and its clipping in any of ModelZoo's file layouts."""

from collections.abc import Mapping
from dataclasses import dataclass

from static_optim.config.node import Node, nearest, spelling

_USED = ("optimizer", "schedulers", "precision")
_TRAINER = ("init", "fit", "validate", "validate_all")
_INIT = (
    *_USED,
    *("autorestart", "backend", "callbacks", "checkpoint", "device", "loggers", "logging"),
    *("loop", "model", "model_dir", "seed", "sparsity"),
)
_LEGACY_SECTIONS = ("train_input", "eval_input", "runconfig", "wandb")
_CLIPPING = ("max_gradient_norm", "max_gradient_value")
_LOSS_SCALING = (
    *("loss_scaling_factor", "initial_loss_scale", "steps_per_increase"),
    *("min_loss_scale", "max_loss_scale"),
)
_PRECISION = (
    *_CLIPPING,
    *_LOSS_SCALING,
    *("enabled", "fp16_type", "precision_opt_level", "log_loss_scale"),
)
# The legacy form kept these in the optimizer's block, though they belong to the training loop.
_LEGACY_LOOP = (*_LOSS_SCALING, "grad_accum_steps", "log_summaries")


@dataclass(frozen=True)
class Blocks:
    """The parts of a config that concern the optimizer."""

    name: str
    arguments: Node
    schedulers: list[Node]
    legacy_learning_rate: Node | None
    max_gradient_norm: Node | None
    max_gradient_value: Node | None
    mup_bases: list[Node]


def find_blocks(root: Node, phase: int | None) -> Blocks:
    sections = _sections(root, phase)
    optimizer = sections["optimizer"]
    schedulers = sections["schedulers"].items() if "schedulers" in sections else []
    precision = sections.get("precision", Node(None))
    precision.fields(_PRECISION)
    bases = _mup_bases(sections["model"]) if "model" in sections else []

    legacy = isinstance(optimizer.value, Mapping) and optimizer.get("optimizer_type")
    if not legacy:
        if isinstance(optimizer.value, Mapping) and len(optimizer.value) > 1:
            optimizer.fail(
                "expected one optimizer name with its arguments under it, or an 'optimizer_type' "
                f"beside them; got {list(optimizer.entries())}"
            )
        name, arguments = optimizer.named_block("optimizer")
        by_norm, by_value = map(precision.get, _CLIPPING)
        return Blocks(name, arguments, schedulers, None, by_norm, by_value, bases)

    for key in _CLIPPING:
        if (twice := optimizer.get(key)) and precision.get(key):
            twice.fail(f"also set in {precision.path}")
    learning_rate = optimizer.get("learning_rate")
    taken = ["optimizer_type", *_CLIPPING, *_LEGACY_LOOP]
    if learning_rate and isinstance(learning_rate.value, Mapping | list | tuple):
        taken.append("learning_rate")
    by_norm, by_value = [optimizer.get(key) or precision.get(key) for key in _CLIPPING]
    arguments = optimizer.without(*taken)
    return Blocks(legacy.read(str), arguments, schedulers, learning_rate, by_norm, by_value, bases)


def _mup_bases(model: Node) -> list[Node]:
    """The base sizes of muP. The rest of the block is not ours to check."""
    if not isinstance(model.value, Mapping):
        return []
    keys = [key for key in model.value if str(key).startswith("mup_base_")]
    return list(filter(None, map(model.get, keys)))


def _sections(root: Node, phase: int | None) -> dict[str, Node]:
    """Descends to the mapping that holds `optimizer`, and returns the sections in use."""
    trainers = _trainers(root)
    if phase is None and len(trainers) > 1:
        root.fail(f"it has {len(trainers)} trainers; choose one with phase, counting from 0")
    if not 0 <= (phase or 0) < max(1, len(trainers)):
        root.fail(f"there is no phase {phase}")

    if trainers:
        trainer = trainers[phase or 0]
        trainer.fields(_TRAINER)
        holder = trainer.get("init") or trainer.fail("it has no 'init'")
        holder.fields(_INIT)
    elif root.get("optimizer"):
        holder = root
        _check_outer_keys(root)
    elif root.get("optimizer_type") or len(root.entries()) == 1:
        _refuse_near_misses(root)
        return {"optimizer": root}
    else:
        holder = root
        _refuse_near_misses(root)

    sections = {key: node for key in (*_USED, "model") if (node := holder.get(key))}
    return sections if "optimizer" in sections else holder.fail("it has no 'optimizer'")


def _trainers(root: Node) -> list[Node]:
    if trainer := root.get("trainer"):
        for key, node in root.entries().items():
            if spelling(key, ("schedulers", "precision")):
                node.fail("this belongs under trainer.init")
        # A run in several phases lists them, each under a `trainer` key of its own.
        return [phase.get("trainer") or phase for phase in trainer.items()]
    if root.get("init"):
        return [root]
    if root.get("optimizer"):
        return []
    # Some tools keep a whole trainer under a key of their own.
    blocks = [node for node in root.entries().values() if isinstance(node.value, Mapping)]
    return [trainer for block in blocks if (trainer := block.get("trainer"))]


def _refuse_near_misses(root: Node) -> None:
    expected = _USED if root.get("optimizer") else (*_USED, "trainer", "optimizer_type")
    absent = [name for name in expected if not spelling(name, root.entries())]
    for key, node in root.entries().items():
        if not spelling(key, expected) and nearest(key, absent, cutoff=0.75):
            node.choose(key, absent, "key")


def _check_outer_keys(root: Node) -> None:
    """Other keys at the top may hold anchors or a user's own settings, so they only warn."""
    _refuse_near_misses(root)
    for key, node in root.entries().items():
        if spelling(key, _CLIPPING):
            node.fail("this belongs under precision")
        if not spelling(key, (*_INIT, *_LEGACY_SECTIONS)):
            node.warn("not a key of ModelZoo's, so it has no effect here")
