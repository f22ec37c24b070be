"""A rule as a graph of elementwise operators, per-tensor scalars and whole-tensor sums."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from static_optim.engine.slots import Slot, Unsupported
from static_optim.engine.update import advance, stored
from static_optim.hyperparameters import arrange
from static_optim.rules.algorithm import Rule
from static_optim.rules.state import PARAM

aten = torch.ops.aten
SUM = aten.sum.default

# Elementwise in effect, but not tagged so by torch.
_UNTAGGED = {"_to_copy", "alias", "detach", "full_like", "ones_like", "scalar_tensor", "zeros_like"}


_tracing = threading.RLock()


class Input(NamedTuple):
    kind: Literal["elements", "scalar", "other", "grad", "hyperparameter", "multiplier", "numel"]
    key: Any = None  # the name of a stored tensor, or an index into the hyperparameter vector


@dataclass(eq=False)
class Program:
    """`advance` for one rule, one choice of flags and one choice of dtypes."""

    nodes: list[fx.Node]
    inputs: dict[fx.Node, Input]
    outputs: dict[str, fx.Node]
    identity: str  # equal for programs that compute the same thing
    sees_shapes: bool
    # Nodes with a value for each element. The others have one value for the whole tensor.
    varying: set[fx.Node] = field(default_factory=set)
    # How many sums must finish, one after another, before a node can be computed.
    stage: dict[fx.Node, int] = field(default_factory=dict)

    @property
    def sums(self) -> list[fx.Node]:
        return [node for node in self.nodes if node.target is SUM]

    def applies_multiplier(self, node: fx.Node) -> bool:
        """Whether it is `grad * multiplier`, which a step with no multiplier can leave out."""
        return Input("multiplier") in map(self.inputs.get, node.all_input_nodes)


def dtype_of(node: fx.Node) -> torch.dtype:
    return node.meta["val"].dtype


def kwargs_on(device: torch.device, node: fx.Node) -> dict[str, Any]:
    """The node's keyword arguments, with `device` in place of the one that it was traced on."""
    return {**node.kwargs, "device": device} if "device" in node.kwargs else node.kwargs


def trace(slot: Slot, rule: Rule, counts: bool) -> Program:
    """The slot's program, or `Unsupported` if its rule is not made of such parts."""
    known = dict.fromkeys(slot.elementwise, "elements") | dict.fromkeys(slot.scalars, "scalar")
    kinds = {PARAM: "elements"} | {name: known.get(name, "other") for name in slot.state}
    dtypes = (slot.param.dtype, *(tensor.dtype for tensor in slot.state.values()))
    settings = repr((slot.mirror.constants, slot.mirror.positions))
    by_shape = _cache_for(rule, counts, tuple(kinds.items()), dtypes, settings)

    # Most rules never look at a shape, and then one trace serves every parameter.
    shapes: list[tuple[int, ...] | None] = [None, tuple(slot.param.shape)]
    for shape in shapes:
        if shape not in by_shape:
            with _tracing:  # make_fx keeps global state
                by_shape[shape] = _attempt(slot, rule, counts, kinds, shape)
        outcome, sees_shapes = by_shape[shape]
        if not sees_shapes:
            break
    if isinstance(outcome, str):
        raise Unsupported(outcome)
    return outcome


def count_sums(slot: Slot, rule: Rule | None) -> int | None:
    """The rule's whole-tensor sums, or None if it could tell a part from the whole otherwise."""
    try:
        program = trace(slot, rule or slot.rule, counts=rule is None)
    except Unsupported:
        return None
    return None if program.sees_shapes else len(program.sums)


@functools.lru_cache(maxsize=256)
def _cache_for(*key: Any) -> dict[Any, tuple[Program | str, bool]]:
    return {}


class _ShapeSpy(TorchFunctionMode):
    """Notices when Python code learns anything of a tensor's shape."""

    _QUERIES = (
        *(Tensor.shape.__get__, Tensor.ndim.__get__),  # type: ignore[attr-defined]
        *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.__len__, torch.numel),
        *(Tensor.nelement, Tensor.ndimension, Tensor.is_contiguous),
    )
    asked = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.asked |= func in self._QUERIES
        return func(*args, **(kwargs or {}))


def _attempt(
    slot: Slot, rule: Rule, counts: bool, kinds: dict[str, Any], shape: tuple[int, ...] | None
) -> tuple[Program | str, bool]:
    """The program or the reason that there is none, and whether that depends on the shape."""
    from torch.fx.experimental.proxy_tensor import make_fx

    examples = _examples(slot, kinds, (2, 3) if shape is None else shape)
    spy = _ShapeSpy()
    given: dict[Input, Tensor] = {}
    names: list[str] = []

    def flat_update(*values: Tensor) -> list[Tensor]:
        given.update(zip(examples, values, strict=True))
        cells = [value for source, value in given.items() if source.kind == "hyperparameter"]
        hp = arrange(cells, slot.mirror.positions, slot.mirror.constants)
        tensors = {name: given[Input(kind, name)] for name, kind in kinds.items()}
        with spy:
            new = advance(
                rule, tensors, given[Input("grad")], hp, given[Input("multiplier")], counts
            )
        names.extend(new)
        return list(new.values())

    try:
        module = make_fx(flat_update, _rewrites(given))(*examples.values())
    except Exception as error:  # the plain path runs the rule, and reports a real fault as it is
        return f"the rule cannot be traced: {error}", spy.asked
    module.graph.eliminate_dead_code()
    module.recompile()
    *nodes, output = module.graph.nodes
    described = [(source, example.dtype) for source, example in examples.items()]
    program = Program(
        nodes,
        inputs=dict(zip(nodes, examples, strict=False)),
        outputs=dict(zip(names, output.args[0], strict=True)),
        identity=f"{described}{names}{module.code}",
        sees_shapes=spy.asked,
    )
    return _classify(program) or program, spy.asked


def _examples(slot: Slot, kinds: dict[str, Any], shape: tuple[int, ...]) -> dict[Input, Tensor]:
    def like(dims: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty(dims, dtype=dtype, device="meta")

    examples = {
        Input(kinds[name], name): like(
            shape if kinds[name] == "elements" else tensor.shape, tensor.dtype
        )
        for name, tensor in stored(slot).items()
    }
    wide = torch.promote_types(slot.param.dtype, torch.float32)
    examples[Input("grad")] = like(shape, wide)
    examples[Input("multiplier")] = like((), wide)
    examples[Input("numel")] = like((), wide)
    for index in range(len(slot.mirror.numbers)):
        examples[Input("hyperparameter", index)] = like((), slot.mirror.vector.dtype)
    return examples


def _rewrites(given: dict[Input, Tensor]) -> dict[Any, Callable[..., Any]]:
    """Other spellings of a whole-tensor sum."""

    def total(x: Tensor, dim: Any = None, keepdim: bool = False, **unsupported: Any) -> Any:
        return NotImplemented if dim or keepdim or any(unsupported.values()) else SUM(x)

    def norm(x: Tensor, order: float = 2, *args: Any, **kwargs: Any) -> Any:
        squares = total(x * x, *args, **kwargs) if order == 2 else NotImplemented
        return squares if squares is NotImplemented else squares.sqrt()

    def mean(x: Tensor, **kwargs: Any) -> Any:
        return SUM(x, **kwargs) / given[Input("numel")]

    return {
        aten.sum.dim_IntList: total,
        aten.linalg_vector_norm.default: norm,
        aten.mean.default: mean,
    }


def _classify(program: Program) -> str | None:
    """Fill in `varying` and `stage`. Returns what stands in the way, if anything does."""
    for node in program.nodes:
        operands = node.all_input_nodes
        program.stage[node] = max((program.stage[operand] for operand in operands), default=0)
        varies = any(operand in program.varying for operand in operands)
        if node in program.inputs:
            source = program.inputs[node]
            if source.kind == "other" and node.users:
                return f"state {source.key!r} is neither one number nor shaped like the parameter"
            varies = source.kind in ("elements", "grad")
        elif node.target is SUM and varies:
            program.stage[node] += 1
            varies = False
        elif not _is_elementwise(node.target):
            return f"the rule uses {node.target}, which is not elementwise"
        if varies:
            program.varying.add(node)
    for name, node in program.outputs.items():
        if node in program.varying and Input("elements", name) not in program.inputs.values():
            return f"the rule gives state {name!r} the parameter's shape"
    return None


def _is_elementwise(op: Any) -> bool:
    if not hasattr(op, "overloadpacket") or op.overloadpacket.__name__.endswith("_"):
        return False
    return torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in _UNTAGGED
