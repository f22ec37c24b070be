"""Turns ModelZoo's optimizer block into one of our classes and its arguments."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from static_optim.algorithms import Hybrid, exported
from static_optim.algorithms.routing import PURPOSES
from static_optim.config.node import Node
from static_optim.interop.checkpoints import CEREBRAS_LAMB, NO_TRUST_RATIO
from static_optim.options import Options
from static_optim.runtime.optimizer import Optimizer

# What ModelZoo gives a block with no learning rate, if the class has no default of its own
_NO_DEFAULT_LR = {"lr": 0.1}
_GROUPING_KEYS = ("params", "adjust_learning_rate")


@dataclass(frozen=True)
class _Form:
    """How `cerebras.pytorch.optim`'s class of some name differs from ours."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The arguments that make ours compute what theirs does."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Their name for an argument, and ours."""
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """A flag of theirs, and the arguments that stand for it."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """A key for which Cerebras refuses all values but one."""
    ignored: Mapping[str, Any] = field(default_factory=dict)
    """A key that ModelZoo's own files carry and it ignores, and the value that is in force."""


_ADAM = {"eps": 1e-6, "weight_decay": 0.0, "eps_before_correction": True}
_CEREBRAS_FORMS = {
    "Adadelta": _Form(),
    "Adafactor": _Form(
        {**_NO_DEFAULT_LR, "variant": "cerebras", "eps": (1e-30, 1e-3)},
        renamed={"decay_rate": "beta2_decay", "clip_threshold": "d"},
        fixed={"beta1": None, "relative_step": False, "warmup_init": False},
    ),
    "Adagrad": _Form({"eps": 1e-6}),
    "Adam": _Form(_ADAM, ignored={"correct_bias": True}),
    "AdamW": _Form(_ADAM),
    "Adamax": _Form({"lr": 1e-3, "eps": 1e-6}),
    "ASGD": _Form(),
    "Lamb": _Form({"eps": 1e-6, **CEREBRAS_LAMB}, presets={"adam": NO_TRUST_RATIO}),
    "Lion": _Form(),
    "Muon": _Form({"lr": 0.02, "weight_decay": 0.01, "adjust_lr_fn": "cerebras"}),
    "NAdam": _Form(),
    "RAdam": _Form({"eps": 1e-6}),
    "RMSprop": _Form(),
    "Rprop": _Form({"lr": 1e-3}),
    "SGD": _Form({**_NO_DEFAULT_LR, "dampen_first_step": True}),
}


def defaults_of(optimizer: type[Optimizer]) -> dict[str, Any]:
    """The constructor's own settings. One that is required has `inspect.Parameter.empty`."""
    _, *parameters = inspect.signature(optimizer).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is not p.VAR_KEYWORD}


def default_lr(name: str, optimizer: type[Optimizer]) -> float:
    return _CEREBRAS_FORMS.get(name, _Form()).defaults.get("lr", defaults_of(optimizer)["lr"])


def read_optimizer(name: str, block: Node) -> tuple[str, type[Optimizer], dict[str, Any]]:
    """The name as it is properly spelled, its class, and the arguments for it.

    A name that Cerebras has too means their defaults and arithmetic. `StaticName` means ours.
    """
    classes = {prefix + n: cls for prefix in ("", "Static") for n, cls in exported().items()}
    name = block.choose(name, classes, "optimizer")
    form = _CEREBRAS_FORMS.get(name, _Form())
    defaults, types = defaults_of(classes[name]), _types_of(classes[name])
    argument_for = {key: key for key in types} | {"learning_rate": "lr", **form.renamed}

    arguments = {key: value for key, value in form.defaults.items() if key != "lr"}
    given: dict[str, Node] = {}
    keys = [*argument_for, *form.presets, *form.fixed, *form.ignored, *_GROUPING_KEYS]
    for key, node in block.fields(keys).items():
        if key in form.ignored:
            if node.read(bool) != form.ignored[key]:
                node.warn(f"ignored, as in ModelZoo: for {name} it is always {form.ignored[key]}")
        elif key in form.fixed:
            if node.read(bool | float | None) is not form.fixed[key]:
                node.fail(f"only {form.fixed[key]} is supported, as on Cerebras")
        elif key in form.presets:
            arguments.update(form.presets[key] if node.read(bool) else {})
        elif key in argument_for:
            argument = argument_for[key]
            if given.setdefault(argument, node) is not node:
                node.fail(f"it sets the same thing as {given[argument].path}")
            is_nested = issubclass(classes[name], Hybrid) and argument in _HYBRIDS_BLOCKS
            read = _HYBRIDS_BLOCKS[argument](node) if is_nested else node.read(types[argument])
            arguments[argument] = read

    for key, default in defaults.items():
        if default is inspect.Parameter.empty and key not in arguments:
            block.fail(f"it needs {key!r}")
    return name, classes[name], arguments


def _types_of(optimizer: type[Optimizer]) -> dict[str, Any]:
    """The annotation of each keyword that the constructor takes, the shared options included."""
    hints = typing.get_type_hints(optimizer.__init__)
    return {key: hints[key] for key in defaults_of(optimizer)} | typing.get_type_hints(Options)


def _read_arguments(name: str, block: Node) -> dict[str, Any]:
    """The arguments that Hybrid is to give one of our algorithms."""
    types = _types_of(exported()[name])
    fields = block.fields([*types, "learning_rate"])
    if rate := fields.pop("learning_rate", None):
        if "lr" in fields:
            rate.fail(f"it sets the same thing as {fields['lr'].path}")
        fields["lr"] = rate
    return {key: node.read(types[key]) for key, node in fields.items()}


def _read_choice(node: Node) -> Any:
    """An algorithm's name, or that with its arguments. A dict config may also give a class."""
    keys = node.value if isinstance(node.value, Mapping) else [node.value]
    if any(isinstance(key, type) for key in keys):
        return node.value
    given, block = node.named_block("algorithm")
    name = block.choose(given, exported(), "algorithm")
    return given if isinstance(node.value, str) else {given: _read_arguments(name, block)}


_HYBRIDS_BLOCKS: dict[str, Callable[[Node], Any]] = {
    **dict.fromkeys(("embeddings", "matrices", "others"), _read_choice),
    **{
        name.lower(): functools.partial(_read_arguments, name)
        for name in ("Sinkhorn", "Muon", "AdamW")
    },
    "rates": lambda node: {key: each.read(float) for key, each in node.fields(PURPOSES).items()},
    "routing": lambda node: {glob: _read_choice(each) for glob, each in node.entries().items()},
}
