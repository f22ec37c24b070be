"""How tensors lie in memory."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is simply memory at an address."""
    return type(tensor) in (Tensor, nn.Parameter) and (tensor.is_cpu or tensor.is_cuda)


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in whatever order."""
    return tensor.is_contiguous() or tensor.detach().permute(memory_order(tensor)).is_contiguous()


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    return tuple(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape lay out their elements alike."""
    return a.stride() == b.stride() or all(
        size <= 1 or i == j for size, i, j in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def turns(jobs: Sequence[Iterable[Tensor]]) -> list[int]:
    """For jobs that write these tensors: a turn each, later than any earlier job that it overlaps.

    Jobs with the same turn may run at once.
    """
    spans = sorted(
        (*_span(tensor), job)
        for job, tensors in enumerate(jobs)
        for tensor in tensors
        if is_ordinary(tensor) and tensor.numel() > 0
    )
    overlaps: set[tuple[int, int]] = set()
    unfinished: list[tuple[int, int]] = []
    for start, end, job in spans:
        unfinished = [(reach, other) for reach, other in unfinished if reach > start]
        overlaps |= {(max(job, other), min(job, other)) for _, other in unfinished if other != job}
        unfinished.append((end, job))
    turn = [0] * len(jobs)
    for later, earlier in sorted(overlaps):
        turn[later] = max(turn[later], turn[earlier] + 1)
    return turn


def _span(tensor: Tensor) -> tuple[int, int]:
    """The CPU and the GPUs share one space of addresses."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
