"""Which of Hybrid's roles each parameter of a model has."""

import re
import warnings
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from static_optim.algorithms.matrix_views import INTERLEAVED
from static_optim.backends.dtensor.layout import hidden_sharder

EMBEDDINGS, MATRICES, OTHERS = "embeddings", "matrices", "others"
# What a parameter is for, whichever algorithm it gets. Gains are all that is none of the others.
_, EMBEDDING, HEAD, GAINS = PURPOSES = MATRICES, "embedding", "head", "gains"

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_HEAD_NAME = re.compile(r"(.*_)?head|output|classifier|score|unembed.*")
_TABLE_NAME = re.compile(r"emb|token|(^|_)(pos|position|positions|positional|pe|wpe)(_|$)")
# Kinds of parameter on which recipes disagree. `routing` takes these words in place of a glob.
KINDS = {
    "adapters": re.compile(r"(^|\.)lora_(embedding_)?[AB]\b"),
    "routers": re.compile(r"(^|\.)(router(\.\w+)?|gate)\.weight$"),
    "position_biases": re.compile(r"relative_attention_bias\.weight$"),
    "decay_rates": re.compile(r"(^|\.)A_log$"),
}
STACKED_LINEARS = "stacked_linears"  # a kind too. Saved checkpoints have them among the others.


class Assignment(NamedTuple):
    """What the model tells about one parameter."""

    name: str
    role: str  # or, if a glob has overruled that, the name of an algorithm
    reason: str
    decays: bool = True
    stacked: bool | str = False  # as Muon takes it
    transposed: bool = False  # stored as (in, out)
    kind: str | None = None
    purpose: str = GAINS


class Parts(nn.ModuleList):
    """The stages of a pipeline that one rank holds. Any of them may have a head, or none."""


def as_model(given: Any) -> Any:
    """A list of modules as `Parts`, and anything else as it is."""
    is_list = isinstance(given, list | tuple) and len(given) > 0
    return Parts(given) if is_list and all(isinstance(x, nn.Module) for x in given) else given


class Route(NamedTuple):
    """Which algorithm updates one parameter, and why."""

    parameter: str
    shape: tuple[int, ...]
    algorithm: str
    group: int
    reason: str


class Routing(list[Route]):
    """A list of routes that prints as a table."""

    def __str__(self) -> str:
        rows = [Route._fields, *([str(cell) for cell in route] for route in self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def route(model: nn.Module, overrides: Mapping[str, str]) -> dict[Tensor, Assignment]:
    """`overrides` maps globs, or `KINDS`, to algorithms, and the first match wins."""
    if lazy := [name for name, param in model.named_parameters() if is_lazy(param)]:
        raise ValueError(f"{lazy[0]!r} is lazy and has no shape yet: run the model once first")
    is_part = isinstance(model, Parts)
    stages = list(model.children()) if is_part else [model]
    heads = [head for stage in stages for head in _heads(stage, is_part)]
    uses: dict[Tensor, list[Assignment]] = {}  # a tied weight has several
    for stage, name, param in _named(stages, model):
        if sharder := hidden_sharder(param):
            raise ValueError(f"{sharder} has flattened {name!r}, and matrices need their shapes")
        layer = stage.get_submodule(name.rpartition(".")[0])
        use = _choose(name, param, layer, layer in heads)
        if use.role == MATRICES:
            use = use._replace(purpose=MATRICES)
        if use.role != OTHERS and (kind := _kind_of(name, stage)):
            use = use._replace(kind=kind, reason=f"{use.reason}, one of the {kind!r}")
        uses.setdefault(param, []).append(use)

    every = [use for tied in uses.values() for use in tied]
    for glob in () if is_part else overrides:  # another stage may have the match
        if not any(_matches(use, glob) for use in every):
            names = [use.name for use in every[:3]]
            raise ValueError(f"routing {glob!r} matches no parameter; names look like {names}")
    return {param: _settle(tied, overrides) for param, tied in uses.items()}


def _named(stages: list[nn.Module], model: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    """Stages keep their own names, unless those clash. Then each name begins with its stage's."""
    for owners in (stages, [model]):
        named = [(x, *pair) for x in owners for pair in x.named_parameters(remove_duplicate=False)]
        if len({name for _, name, _ in named}) == len(named):
            break
    return named


def warn_of_position_biases(assignments: Mapping[Tensor, Assignment]) -> None:
    """They keep their role, since saved checkpoints have them in its group."""
    for param, each in assignments.items():
        if (each.kind, each.role) == ("position_biases", EMBEDDINGS) and param.requires_grad:
            warnings.warn(
                f"Hybrid takes {each.name!r} for an embedding, and such biases learn slowly under "
                'Sinkhorn. Pass routing={"position_biases": "adamw"}, or else, to resume a run '
                'that began without that, routing={"position_biases": "sinkhorn"}.',
                stacklevel=5,
            )
            return


def _kind_of(name: str, model: nn.Module) -> str | None:
    kind = next((kind for kind, pattern in KINDS.items() if pattern.search(name)), None)
    if kind == "routers" and name.endswith("gate.weight"):  # a dense MLP may have a gate too
        siblings = model.get_submodule(".".join(name.split(".")[:-2])).named_children()
        return kind if any("expert" in sibling for sibling, _ in siblings) else None
    return kind


def _matches(use: Assignment, glob: str) -> bool:
    return use.kind == glob or fnmatchcase(use.name, glob)


def _settle(uses: list[Assignment], overrides: Mapping[str, str]) -> Assignment:
    """One assignment for all of a parameter's names. A table is a table, whatever else it is."""
    assignment = next((use for use in uses if use.role == EMBEDDINGS), uses[0])
    if any(use.purpose == EMBEDDING for use in uses):
        assignment = assignment._replace(purpose=EMBEDDING)
    reason = assignment.reason
    for glob, algorithm in overrides.items():
        if any(_matches(use, glob) for use in uses):
            assignment, reason = assignment._replace(role=algorithm), f"matches {glob!r}"
            break
    if len(uses) > 1:
        reason += ", tied to " + ", ".join(use.name for use in uses[1:])
    return assignment._replace(name=uses[0].name, reason=reason)


def _choose(name: str, param: Tensor, layer: nn.Module, is_head: bool) -> Assignment:
    leaf, kind = name.rpartition(".")[2].lower(), type(layer).__name__.lower()
    if param.ndim < 2 or "bias" in leaf or kind.endswith("norm"):
        return Assignment(name, OTHERS, "bias or gain", decays=False)
    if sum(size > 1 for size in param.shape) < 2 or param.numel() == 0:
        return Assignment(name, OTHERS, "a vector in all but shape")
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return Assignment(name, EMBEDDINGS, "embedding", purpose=EMBEDDING)
    if _is_transposed(layer):
        if is_head:  # Sinkhorn needs the vocabulary in the rows
            return Assignment(
                name, OTHERS, "head stored as (in, out)", transposed=True, purpose=HEAD
            )
        return Assignment(name, MATRICES, "matrix stored as (in, out)", transposed=True)
    if is_head:
        return Assignment(name, EMBEDDINGS, "head", purpose=HEAD)
    if isinstance(layer, _CONVOLUTIONS):
        if layer.groups > 1 and param.shape[1] == 1:
            return Assignment(name, OTHERS, "depthwise filters")
        return Assignment(name, MATRICES, "convolution")
    if _TABLE_NAME.search(leaf):
        return Assignment(name, OTHERS, "learned positions or tokens")
    if param.ndim == 2:
        return Assignment(name, MATRICES, "matrix")
    if kind == "topkexpertssparselinear":  # ModelZoo's
        return Assignment(
            name, MATRICES, "experts stored as (out, experts, in)", stacked=INTERLEAVED
        )
    if "expert" in name.lower() or "expert" in kind:
        return Assignment(name, MATRICES, "stack of experts", stacked=True)
    if isinstance(layer, nn.Linear):
        reason = f"one of the {STACKED_LINEARS!r}"
        return Assignment(
            name, OTHERS, reason, stacked=True, kind=STACKED_LINEARS, purpose=MATRICES
        )
    return Assignment(name, OTHERS, "neither a convolution nor experts", stacked=True)


def _is_transposed(layer: nn.Module) -> bool:
    """Hugging Face's `Conv1D`, a linear layer with its weight as (in, out)."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def _heads(model: nn.Module, is_part: bool) -> list[nn.Module]:
    """The layers that make predictions, by the best evidence that there is."""
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) or _is_transposed(layer)
    }
    declared = [_declared_head(module) for module in model.modules()]
    if found := [layer for layer in layers.values() if layer in declared]:
        return found

    # A layer such as blocks.11.mlp.output is one of a series, whatever its name and shape.
    outer = {name: layer for name, layer in layers.items() if not re.search(r"(^|\.)\d+\.", name)}
    if found := [outer[name] for name in outer if _HEAD_NAME.fullmatch(name.rpartition(".")[2])]:
        return found

    oblong = [layer for layer in outer.values() if len(set(_weight_shape(layer))) > 1]
    tables = [_weight_shape(m) for m in model.modules() if isinstance(m, nn.Embedding)]
    if found := [layer for layer in oblong if _weight_shape(layer) == max(tables, default=None)]:
        return found[-1:]
    return [] if is_part else [layer for layer in list(layers.values())[-1:] if layer in oblong]


def _declared_head(module: nn.Module) -> nn.Module | None:
    """What a Hugging Face or ModelZoo model calls its head."""
    try:
        return module.get_output_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        return None


def _weight_shape(layer: nn.Module) -> tuple[int, ...]:
    return tuple(layer.weight.shape)  # type: ignore[arg-type]
