"""Many tensors in one buffer, so that an operator on it serves them all.

Each tensor keeps a storage of its own, which is a slice of the buffer's. To pickle, safetensors and
Accelerate it is then separate. A compiler cannot see the overlap either, so a graph must not take
both a buffer and a tensor inside it.
"""

import math
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor, UntypedStorage

from static_optim import torch_private
from static_optim.program.memory import is_dense, is_ordinary, memory_order
from static_optim.rules.codes import BLOCK, scales_shape

GRAD = "<grad>"
_WIDTHS = (1024, 256, 64, 32, 16, 8)
Form = Literal["elements", "scales", "own"]  # the shape of what a buffer holds for each tensor
_ALIGNMENT = 16  # bytes, which Inductor takes for granted at the start of a storage

# For each slice, the storage of its buffer. It outlasts plans, so that the next can reuse it.
_wholes: "weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage]" = weakref.WeakKeyDictionary()


class Pack:
    """Tensors that are alike, in buffers of equal rows. Each tensor starts a row.

    Attributes:
        buffers: By the name of what each holds. One for scalars has an entry for each tensor.
        owners: For each row, which tensor it belongs to. None if each tensor is one row.
        filled: For each row, how many elements are not padding. None if there is no padding.
        orders: For each tensor, its dimensions from outermost in memory. None if contiguous.
        has_state: Whether the buffers hold all the state, so that a rule can run on them.
    """

    def __init__(self, params: Sequence[Tensor], in_blocks: bool) -> None:
        numels, device = [param.numel() for param in params], params[0].device
        self.count, self.width, self.elements = (
            len(params),
            _width(numels, BLOCK if in_blocks else 8),
            sum(numels),
        )
        lengths = [-(-numel // self.width) for numel in numels]
        *self.starts, self.rows = accumulate([0, *lengths])
        self.orders = [
            memory_order(p) if is_dense(p) and not p.is_contiguous() else None for p in params
        ]
        self.is_contiguous = not any(self.orders)
        self.are_vectors = all(param.ndim == 1 for param in params)
        self.buffers: dict[str, Tensor] = {}
        self.aliases: dict[Any, Tensor] = {}
        self.has_state = False
        self._slices: dict[str, list[UntypedStorage]] = {}  # a plan knows them by their addresses
        self.numels, self.lengths = (torch.tensor(x, device=device) for x in (numels, lengths))
        self.owners = self.filled = None
        self.first_rows = torch.tensor(self.starts, device=device)
        if self.rows > self.count:
            self.owners = torch.repeat_interleave(self.lengths.int(), output_size=self.rows)
        if self.rows * self.width > self.elements:
            self.filled = torch.full((self.rows,), self.width, dtype=torch.int32, device=device)
            self.filled[self.lengths.cumsum(0) - 1] = ((self.numels - 1) % self.width + 1).int()
        self._places = [
            (p.shape, p.stride() if is_dense(p) else _contiguous(p.shape), row * self.width)
            for p, row in zip(params, self.starts, strict=True)
        ]

    def hold(self, name: str, tensors: Sequence[Tensor], form: Form = "elements") -> None:
        """Move `tensors` themselves into a buffer, unless they lie in one already.

        The buffer is new otherwise, since the caller may still have parts of an earlier one.
        """
        if not (all(map(is_packed, tensors)) and self.adopt_buffer(name, tensors, form)):
            shape, places = self._layout(tensors[0], form)
            self.buffers[name] = buffer = tensors[0].new_ones(shape)  # a rule may divide by padding
            for tensor, place in zip(tensors, places, strict=True):
                tensor.data = _part_of(buffer, *place).copy_(tensor.detach())
            torch_private.note_move()
        self._slices[name] = [tensor.untyped_storage() for tensor in tensors]

    def adopt_buffer(self, name: str, tensors: Sequence[Tensor], form: Form = "elements") -> bool:
        """Take over the buffer in which `tensors` lie as this pack would lay them, if they do."""
        shape, places = self._layout(tensors[0], form)
        whole, dtype = whole_of(tensors[0]), tensors[0].dtype
        found = whole.nbytes() == math.prod(shape) * dtype.itemsize and all(
            (tensor.shape, tensor.stride(), tensor.dtype) == (*place[:2], dtype)
            and tensor.data_ptr() == whole.data_ptr() + place[2] * dtype.itemsize
            for tensor, place in zip(tensors, places, strict=True)
        )
        if found and name not in self.buffers:
            self.buffers[name] = tensors[0].new_empty(0).set_(whole, 0, shape)  # type: ignore[call-overload]
        return found

    def alias(self, name: str, view: Tensor) -> Tensor:
        """This view of a buffer as a tensor in its own right, the same for all who ask."""
        return self.aliases.setdefault((name, view.shape, view.stride()), view.data)

    def new_views(self, name: str, dtype: torch.dtype) -> list[Tensor]:
        """Zeros in the parameters' shapes, as true views of the buffer."""
        self.buffers[name] = buffer = self.numels.new_zeros((self.rows, self.width), dtype=dtype)
        return [buffer.as_strided(*place).data for place in self._places]

    def _layout(self, first: Tensor, form: Form) -> tuple[tuple[int, int], list[Any]]:
        if form == "elements":
            return (self.rows, self.width), self._places
        if form == "scales":
            shapes = [(scales_shape(shape), offset // BLOCK) for shape, _, offset in self._places]
            places = [(shape, _contiguous(shape), offset) for shape, offset in shapes]
            return (self.rows, self.width // BLOCK), places
        place = first.shape, _contiguous(first.shape)
        offsets = [row * first.numel() for row in range(self.count)]
        return (self.count, first.numel()), [(*place, offset) for offset in offsets]


def whole_of(tensor: Tensor) -> UntypedStorage:
    """The storage of the buffer that the tensor lies in, or else its own."""
    storage = tensor.untyped_storage()
    return _wholes.get(storage, storage)


def is_packed(tensor: Tensor) -> bool:
    """Whether the tensor lies in a pack's buffer."""
    return tensor.untyped_storage() in _wholes and not (tensor.is_cpu and tensor.is_shared())


def users_of_storages(tensors: Iterable[Tensor]) -> Counter[UntypedStorage]:
    """How many of these lie in each storage."""
    return Counter(tensor.untyped_storage() for tensor in tensors if is_ordinary(tensor))


def has_other_users(tensor: Tensor, known: Counter[UntypedStorage]) -> bool:
    """Whether more tensors lie in its storage than are `known` to."""
    return torch_private.tensors_on_storage(tensor) > known[tensor.untyped_storage()]


def can_move(tensor: Tensor, known: Counter[UntypedStorage]) -> bool:
    """Whether no other process uses its memory, and no tensor but those `known`."""
    if not is_ordinary(tensor) or (tensor.is_cpu and tensor.is_shared()):
        return False
    return not has_other_users(tensor, known)


def overlapped_buffers(tensors: Iterable[Tensor]) -> set[int]:
    """The addresses of the buffers that are among `tensors` both whole and in part."""
    storages = [tensor.untyped_storage() for tensor in tensors if is_ordinary(tensor)]
    in_part = {_wholes[each].data_ptr() for each in storages if each in _wholes}
    return in_part & {each.data_ptr() for each in storages if each not in _wholes}


def _part_of(buffer: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    whole, size = buffer.untyped_storage(), buffer.element_size()
    lead = offset % (_ALIGNMENT // size)
    storage = whole[(offset - lead) * size : (offset + math.prod(shape)) * size]
    _wholes[storage] = whole
    return buffer.new_empty(0).set_(storage, lead, shape, strides)


def _width(numels: list[int], least: int) -> int:
    """The length of a row: a multiple of `least` that wastes little on padding."""
    if len(set(numels)) == 1:
        return numels[0] + -numels[0] % least
    allowed = sum(numels) / 32
    return max(least, next((w for w in _WIDTHS if sum(-n % w for n in numels) <= allowed), least))


def _contiguous(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
