"""Recording a rule's operators, on tensors that have a shape, a dtype and a device but no data."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from static_optim import torch_private
from static_optim.program import meetings
from static_optim.program.graph import Batched, Kind, Node, Shape, Source, Unsupported, aten
from static_optim.program.respelling import RESPELLED
from static_optim.rules.codes import block_scales
from static_optim.rules.primitives import across_layer, across_parameters, context, every

POINTWISE = object()
"""In place of a lowering: the backend's kernels take this primitive as they take an operator."""

_SAME = (aten.alias, aten.clone, aten.detach)
_RESHAPES = (aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze)
# Pointwise in effect, but not tagged so by every torch.
_UNTAGGED = {"_to_copy", "expand", "floor_divide", "full_like", "ones_like", "zeros_like"}
_UNTAGGED |= {"scalar_tensor", "masked_fill", "rsub", "__lshift__", "__rshift__", "heaviside"}
_FILLS = {"zeros": 0, "ones": 1, "full": None, "new_zeros": 0, "new_ones": 1, "new_full": None}
_ABOUT_DTYPES = {"promote_types", "result_type", "can_cast"}
_ASKS_SHAPE = {"shape", "ndim", "size", "dim", "numel", "nelement", "ndimension", "__len__"}
_ASKS_SHAPE |= {"nbytes", "__iter__", "is_same_size"}
_CANNOT_SEE = {"grad", "grad_fn", "requires_grad", "is_leaf", "_base", "_version", "is_contiguous"}
_CANNOT_SEE |= {"stride", "data_ptr", "storage_offset", "untyped_storage", "as_strided", "cpu"}


class Tracer:
    """While it is `recording`, every operator and primitive in this thread becomes a node."""

    def __init__(self, device: torch.device, lowerings: Mapping[Any, Any]) -> None:
        self.device, self.lowerings = device, lowerings
        self.asked_shape = False
        self.unseen: str | None = None  # something that the rule read, which differs at run time
        self.meetings: list[Node] = []
        self.primitives: set[Any] = set()
        self.global_step: Tensor | None = None
        self.numel: tuple[Shape, Tensor] | None = None
        self._nodes: dict[int, tuple[Node, Tensor]] = {}  # holding a tensor keeps its id its own
        self._casts: dict[tuple[Node, torch.dtype], Node] = {}
        self._periodic_calls = 0
        self._is_paused = False
        self.depth = 0  # of calls into torch, in which questions are not the rule's
        self._operators = torch_private.dispatch_mode(self._dispatch)

    @contextmanager
    def recording(self) -> Iterator[None]:
        context.tracer = self
        try:
            with torch.no_grad(), _Questions(self), self._operators:
                yield
        finally:
            context.tracer = None

    def source(self, source: Source, shape: Shape, dtype: torch.dtype, per_tensor: bool) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="meta").as_subclass(_Argument)
        self._add(Kind.SOURCE, source, (), {}, tensor, per_tensor)
        return tensor

    def node(self, tensor: Tensor) -> Node:
        if id(tensor) not in self._nodes:
            raise Unsupported("the rule reads a tensor that is not among its arguments")
        return self._nodes[id(tensor)][0]

    # What `respelling` builds on

    def reduction(self, op: Any, x: Tensor, dims: range | None) -> Tensor:
        """Over a run of dimensions, which keep a size of 1, or over everything to a 0-d tensor."""
        args = (x, []) if dims is None else (x, list(dims), True)
        with self._paused():
            result = op(*args)
        if self.node(x).per_tensor:
            return self._add(Kind.RESHAPE, aten.reshape.default, (x, ()), {}, result, True)
        return self._add(Kind.REDUCTION, op, args, {}, result, dims is None)

    def terms(self, x: Tensor, reduced: Tensor) -> Tensor:
        """How many elements of `x` went into each of `reduced`."""
        assert self.numel is not None
        whole = self.node(reduced).per_tensor and not self.node(x).per_tensor
        if whole and x.shape == self.numel[0]:
            return self.numel[1]
        count = x.numel() // max(1, reduced.numel())
        return aten.scalar_tensor(count, dtype=reduced.dtype, device=x.device)

    # Recording

    def primitive(self, primitive: Any, args: Any, kwargs: Any) -> Any:
        if self._is_paused:
            return primitive.__wrapped__(*args, **kwargs)
        self.primitives.add(primitive)
        bound = inspect.signature(primitive).bind(*args, **kwargs)
        bound.apply_defaults()
        args, lowering = bound.args, self.lowerings.get(primitive)
        if primitive is every:
            return self._every(*args)
        if lowering is None and primitive not in (across_parameters, across_layer):
            return primitive.__wrapped__(*args)
        if inspect.isfunction(lowering):
            return lowering(*args)
        with self._paused():
            result = primitive.__wrapped__(*args)
            result = result.clone() if isinstance(result, Tensor) else result
        if lowering is POINTWISE:
            self._add(Kind.POINTWISE, primitive, args, {}, result)
            self.node(result).blockwise = primitive is block_scales
            return result
        if isinstance(lowering, Batched):
            return self._add(Kind.BATCHED, lowering, args, {}, result, False)
        meeting = meetings.next_after([node.op for node in self.meetings], primitive)
        self._add(Kind.MEETING, meeting, args, {}, result, primitive is across_parameters)
        self.meetings.append(self.node(result))
        return result

    def _every(self, period: int, count: Tensor, compute: Any, otherwise: Any) -> Any:
        chosen = every.__wrapped__(period, count, compute, otherwise)  # type: ignore[attr-defined]
        if period > 1 and count is self.global_step:
            self._periodic_calls += 1
            for tensor in [chosen] if isinstance(chosen, Tensor) else chosen:
                _, new, old = (node := self.node(tensor)).args
                if (new.shape, new.dtype, new.per_tensor) == (old.shape, old.dtype, old.per_tensor):
                    node.periodic = period, self._periodic_calls
        return chosen

    def _dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        packet, name = op.overloadpacket, op.overloadpacket.__name__
        if self._is_paused or name in _ABOUT_DTYPES:
            return op(*args, **kwargs)
        if name in _FILLS and not args[name.startswith("new_")]:  # one number
            dtype = op(*args, **kwargs | {"device": "meta"}).dtype
            with self._operators:
                return aten.scalar_tensor(
                    _FILLS[name] if _FILLS[name] is not None else args[-1], dtype=dtype
                )
        if op in RESPELLED:
            with self._operators:
                return RESPELLED[op](*args, **kwargs)
        if torch_private.writes_in_place(op):
            raise Unsupported(f"the rule uses {op}, which writes in place")
        if torch.Tag.nondeterministic_seeded in op.tags or "empty" in name:
            raise Unsupported(f"the rule uses {op}, whose result its arguments do not decide")

        kwargs = {key: v for key, v in kwargs.items() if key not in ("pin_memory", "memory_format")}
        if "device" in kwargs or not any(map(_holds_tensor, args)):
            kwargs["device"] = torch.device("meta")
        result = op(*args, **kwargs)
        if packet in _SAME or (packet is aten._to_copy and result.dtype == args[0].dtype):
            self._nodes[id(result)] = self.node(args[0]), result
            return result
        if packet in _RESHAPES and op is not aten.view.dtype:
            return self._add(
                Kind.RESHAPE, aten.reshape.default, (args[0], result.shape), {}, result
            )
        if packet is aten._to_copy:  # made once, since a kernel may have to write it out
            if (key := (self.node(args[0]), result.dtype)) in self._casts:
                self._nodes[id(result)] = self._casts[key], result
            else:
                self._casts[key] = self.node(self._add(Kind.POINTWISE, op, args, kwargs, result))
            return result
        self.asked_shape |= packet is aten.expand
        pointwise = torch.Tag.pointwise in op.tags or name in _UNTAGGED
        if pointwise and isinstance(result, Tensor):
            return self._add(Kind.POINTWISE, op, args, kwargs, result)
        return self._add(Kind.OTHER, op, args, kwargs, result, False)

    def _add(
        self, kind: Kind, op: Any, args: Any, kwargs: Any, result: Any, per_tensor: Any = None
    ) -> Any:
        def convert(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return (list if isinstance(value, list) else tuple)(map(convert, value))
            return self.node(value) if isinstance(value, Tensor) else value

        node = Node(kind, op, convert(args), (), torch.float32)
        node.kwargs = {key: convert(value) for key, value in kwargs.items()}
        if not isinstance(result, Tensor):
            for index, part in enumerate(result):
                self._add(Kind.OTHER, getitem, (node, index), {}, part, False)
            return result
        with self._paused():
            node.shape, node.dtype = tuple(result.shape), result.dtype
        if per_tensor is None:
            per_tensor = node.numel == 1 and all(each.per_tensor for each in node.operands)
        node.per_tensor = per_tensor
        self._nodes[id(result)] = node, result
        return result

    @contextmanager
    def _paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        self.depth += 1
        try:
            yield
        finally:
            self._is_paused = before
            self.depth -= 1


def _holds_tensor(value: Any) -> bool:
    many = isinstance(value, list | tuple)
    return any(map(_holds_tensor, value)) if many else isinstance(value, Tensor)


class _Questions(TorchFunctionMode):
    """Answers the rule's questions about devices, and notes those about anything else."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tracer, kwargs = self.tracer, dict(kwargs or {})
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
        if name == "device" and func is not torch.device:
            return tracer.device
        if name in ("is_cuda", "is_cpu", "is_xla", "is_meta"):
            return name == f"is_{tracer.device.type}"
        if tracer.depth == 0:
            tracer.asked_shape |= name in _ASKS_SHAPE
            if name in _CANNOT_SEE:
                tracer.unseen = f"a tensor's {name}"
        if name in ("tensor", "as_tensor", "new_tensor") and not _holds_tensor(args[-1]):
            dtype = kwargs.get("dtype", args[0].dtype if name == "new_tensor" else None)
            return _constant(args[-1], dtype)
        args = [self._here(arg) if name == "to" else arg for arg in args]
        if kwargs.get("device") is not None:
            kwargs["device"] = self._here(kwargs["device"])
        tracer.depth += 1
        try:
            return func(*args, **kwargs)
        finally:
            tracer.depth -= 1

    def _here(self, device: Any) -> Any:
        if not isinstance(device, torch.device | str):
            return device
        if torch.device(device).type != self.tracer.device.type:
            raise Unsupported(f"the rule moves a tensor to {device}")
        return "meta"


def _constant(data: Any, dtype: torch.dtype | None) -> Tensor:
    if not isinstance(data, bool | int | float):
        raise Unsupported("the rule makes a tensor of its own from data")
    kind = {bool: torch.bool, int: torch.int64}.get(type(data), torch.get_default_dtype())
    return torch.scalar_tensor(data, dtype=dtype or kind)


class _Argument(Tensor):
    """Notices when the rule takes it for the real parameter, which may carry attributes."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # none

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            _note(f"the attribute {name!r} of a tensor")
        raise AttributeError(name)

    def __hash__(self) -> int:
        _note("the identity of a tensor")
        return id(self)


def _note(unseen: str) -> None:
    if context.tracer is not None and context.tracer.depth == 0:
        context.tracer.unseen = unseen
