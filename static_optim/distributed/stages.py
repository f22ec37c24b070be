"""A rule cut into stages that run on one rank's shards, with sums over the ranks in between.

The rule is traced on the whole shapes, so it may ask for them. Elementwise operators then work on
any part of their operands, and a sum over a dimension that is sharded ends a stage.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from static_optim.distributed.layout import Layout
from static_optim.engine.slots import Slot, Unsupported
from static_optim.engine.update import advance, stored
from static_optim.hyperparameters import Mirror, arrange
from static_optim.rules.algorithm import Rule, Tensors
from static_optim.rules.precision import compute_dtype
from static_optim.rules.state import PARAM

aten = torch.ops.aten
_SUM = aten.sum.dim_IntList
_UNTAGGED = (aten._to_copy, aten.clone, aten.full_like, aten.ones_like, aten.zeros_like)

# For each mesh axis of the parameter, the dimension of a value that it cuts, counted from the end
Cuts = tuple[int | None, ...]


@dataclass
class Stage:
    """`function` maps the values that are alive before the stage to those alive after it."""

    function: Callable[..., list[Tensor]]
    sums: list[tuple[int, list[int]]]  # a value that is one rank's share, and its mesh axes
    writes: dict[str, int]  # values to store now, since nothing later reads what they replace


def first_values(tensors: Tensors, grad: Tensor, cells: list[Tensor]) -> list[Tensor]:
    """What the first stage takes."""
    return [*tensors.values(), grad, *cells]


@dataclass(frozen=True)
class _Signature:
    """All that a trace depends on."""

    rule: Rule
    counts: bool
    tensors: tuple[tuple[str, tuple[int, ...], torch.dtype], ...]
    settings: str
    mirror: Mirror = field(compare=False)


def split(slot: Slot, rule: Rule | None, layouts: Mapping[str, Layout]) -> list[Stage]:
    """The stages of the slot's update, or `Unsupported` if it needs whole tensors."""
    mirror = slot.mirror
    tensors = tuple((name, layouts[name].shape, t.dtype) for name, t in stored(slot).items())
    settings = repr((mirror.constants, mirror.positions, mirror.vector.dtype))
    signature = _Signature(rule or slot.rule, rule is None, tensors, settings, mirror)
    cuts = tuple((name, _cuts_of(layouts[name], layouts[PARAM])) for name, _, _ in tensors)
    return _split(signature, cuts, slot.param.device)


@functools.lru_cache(maxsize=256)
def _split(
    signature: _Signature, stored_cuts: tuple[tuple[str, Cuts], ...], device: torch.device
) -> list[Stage]:
    inputs, nodes, outputs = _trace(signature)
    held = dict(stored_cuts)
    cuts: dict[fx.Node, Cuts] = dict.fromkeys(inputs, (None,) * len(held[PARAM]))
    cuts |= zip(inputs, [*held.values(), held[PARAM]], strict=False)  # the gradient comes next

    computed: dict[fx.Node, int] = {}  # the stage in which each value is computed
    ready = dict.fromkeys(inputs, 0)  # and the first that may use it
    summed: dict[fx.Node, list[int]] = {}
    for node in nodes:
        cuts[node], summed[node] = _propagate(node, cuts, len(held[PARAM]))
        computed[node] = max((ready[operand] for operand in node.all_input_nodes), default=0)
        ready[node] = computed[node] + bool(summed[node])

    # Storing each result as early as possible frees its memory for the stages that follow.
    last_use = {node: max((computed.get(u, 0) for u in node.users), default=-1) for node in ready}
    replaced = dict(zip(held, inputs, strict=False))
    written = {name: max(ready[node], last_use[replaced[name]]) for name, node in outputs.items()}
    for name, node in outputs.items():
        _check_broadcast(node, cuts[node], _shape(replaced[name]), held[name])
        last_use[node] = max(last_use[node], written[name] + 1)

    stages, alive = [], inputs
    for index in range(max(ready.values()) + 1):
        due = [node for node in nodes if computed[node] == index]
        kept = [node for node in (*alive, *due) if last_use[node] > index]
        sums = [(kept.index(node), summed[node]) for node in due if summed[node]]
        writes = {name: kept.index(outputs[name]) for name in outputs if written[name] == index}
        stages.append(Stage(_function(alive, due, kept, device), sums, writes))
        alive = kept
    return stages


@functools.lru_cache(maxsize=256)
def _trace(signature: _Signature) -> tuple[list[fx.Node], list[fx.Node], dict[str, fx.Node]]:
    """The inputs, the operators and the new value of each tensor that changes."""

    def like(shape: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    mirror, changed = signature.mirror, list[str]()
    tensors = {name: like(shape, dtype) for name, shape, dtype in signature.tensors}
    grad = like(tensors[PARAM].shape, compute_dtype(tensors[PARAM].dtype))
    cells = [like((), mirror.vector.dtype) for _ in mirror.numbers]

    def update(*values: Tensor) -> list[Tensor]:
        given = dict(zip(tensors, values, strict=False))
        grad, *cells = values[len(given) :]
        hp = arrange(cells, mirror.positions, mirror.constants)
        new = advance(signature.rule, given, grad, hp, None, signature.counts)
        changed.extend(new)
        return list(new.values())

    try:
        graph = make_fx(update, _RESPELLED)(*first_values(tensors, grad, cells)).graph
    except Exception as error:  # on whole tensors, a real fault is reported as it is
        raise Unsupported(f"the rule cannot be traced: {error}") from None
    for node in graph.nodes:
        if node.op not in ("placeholder", "output") and not _is_pure(node.target):
            raise Unsupported(f"the rule uses {node.target}, a constant, view or in-place write")
    graph.eliminate_dead_code()
    *nodes, output = graph.nodes
    count = sum(node.op == "placeholder" for node in nodes)
    return nodes[:count], nodes[count:], dict(zip(changed, output.args[0], strict=True))


def _is_pure(op: Any) -> bool:
    """Whether it is an operator whose result is a new tensor, so that it may be reordered."""
    if not hasattr(op, "overloadpacket"):
        return False
    return not (op.is_view or op.overloadpacket.__name__.endswith("_") or "out" in op.__name__)


def _sum(x: Tensor, dim: Any = None, keepdim: bool = False, **dtype: Any) -> Tensor:
    return _SUM(x, dim, keepdim, **dtype)


def _mean(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    total = _sum(x, *args, **kwargs)
    return total / (x.numel() // max(total.numel(), 1))


def _norm(x: Tensor, order: float = 2, *args: Any, **kwargs: Any) -> Any:
    return _sum(x * x, *args, **kwargs).sqrt() if order == 2 else NotImplemented


_RESPELLED: dict[Any, Callable[..., Any]] = {
    aten.sum.default: _sum,
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.linalg_vector_norm.default: _norm,
}


def _cuts_of(layout: Layout, param: Layout) -> Cuts:
    dims = dict(zip(layout.axes, layout.dims, strict=True))
    return tuple(dims[axis] - len(layout.shape) if axis in dims else None for axis in param.axes)


def _propagate(node: Any, cuts: Mapping[fx.Node, Cuts], count: int) -> tuple[Cuts, list[int]]:
    """How the node's value is cut, and the mesh axes along which it has yet to be summed."""
    operands = node.all_input_nodes
    result = tuple(
        next((cuts[operand][axis] for operand in operands if cuts[operand][axis]), None)
        for axis in range(count)
    )
    if not any(result):
        return result, []
    if node.target is _SUM:
        operand, dims, *rest = node.args
        keepdim = bool(rest and rest[0])
        ndim = len(_shape(operand))
        over = [dim % ndim - ndim for dim in dims or range(ndim)]
        dropped = [] if keepdim else over
        remaining = tuple(
            None if cut is None or cut in over else cut + sum(dim > cut for dim in dropped)
            for cut in result
        )
        return remaining, [axis for axis, cut in enumerate(result) if cut in over]
    if torch.Tag.pointwise not in node.target.tags and node.target.overloadpacket not in _UNTAGGED:
        raise Unsupported(f"the rule uses {node.target}, which is not elementwise or a sum")
    for operand in operands:
        _check_broadcast(operand, cuts[operand], _shape(node), result)
    return result, []


def _check_broadcast(node: fx.Node, cuts: Cuts, shape: tuple[int, ...], target: Cuts) -> None:
    """Require that a rank's part of `node` broadcasts to its part of a value of `shape`."""
    sizes = (1,) * len(shape) + _shape(node)
    for cut, wanted in zip(cuts, target, strict=True):
        if cut is None:
            fits = wanted is None or sizes[wanted] == 1
        else:
            fits = cut == wanted and sizes[cut] == shape[cut]
        if not fits:
            raise Unsupported("the rule combines tensors that are sharded differently")


def _shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)


def _function(
    given: list[fx.Node], nodes: list[fx.Node], returned: list[fx.Node], device: torch.device
) -> Callable[..., list[Tensor]]:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"value_{index}") for index, node in enumerate(given)}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if "device" in node.kwargs:
            copies[node].update_kwarg("device", device)
    graph.output([copies[node] for node in returned])
    return fx.GraphModule({}, graph).forward
