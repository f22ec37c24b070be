"""Deciding when periodic work is due, and skipping it where the backend can."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from static_optim import torch_private
from static_optim.program.streams import is_capturing

Due = bool | Tensor
Branch = Callable[..., Sequence[Tensor]]


def is_deferred(tensor: Tensor) -> bool:
    """Whether the tensor is a node of a graph that XLA or Cerebras will compile."""
    return tensor.device.type in ("xla", "lazy")


def is_recorded(tensor: Tensor) -> bool:
    """Whether work on the tensor goes into a graph, which must then serve every step."""
    return (
        is_dynamo_compiling()
        or is_deferred(tensor)
        or tensor.is_meta
        or torch_private.is_intercepted()
        or is_capturing(tensor.device)
    )


def select(
    due: Due, compute: Branch, operands: Sequence[Any], olds: Sequence[Tensor]
) -> Sequence[Tensor]:
    """`compute(*operands)` if `due`, else `olds`. Only a graph that cannot branch pays for both."""
    if isinstance(due, bool):
        return compute(*operands) if due else olds
    can_branch = is_dynamo_compiling() and olds[0].device.type in ("cpu", "cuda")
    news = _if_due(due, compute, operands, olds) if can_branch else compute(*operands)
    return [torch.where(due.to(old.device), news[index], old) for index, old in enumerate(olds)]


def _if_due(
    due: Tensor, compute: Branch, operands: Sequence[Any], likes: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The results if they are due, and otherwise memory that nothing has written.

    Tensors go in and out flat. Inductor may pad or permute any other, on one side of the branch.
    """
    forms = [(list(like.shape), like.dtype, like.device) for like in likes]
    restorers = [_flattened(operand) for operand in operands]

    def computed() -> "list[Tensor]":  # in quotes for the Dynamo of torch 2.4
        results = compute(*[restore() for restore in restorers])
        # `torch.cond` wants fresh memory, and Inductor would drop a clone.
        return [torch.where(due.to(x.device), x, False).reshape(-1) for x in results]

    def unwritten() -> "list[Tensor]":
        return [torch.empty(math.prod(s), dtype=dtype, device=device) for s, dtype, device in forms]

    return [x.view(forms[i][0]) for i, x in enumerate(torch.cond(due, computed, unwritten, ()))]


def _flattened(operand: Any) -> Callable[[], Any]:
    """Flatten a tensor, or those in a list. Returns the way back."""
    if isinstance(operand, list):
        restorers = [_flattened(each) for each in operand]
        return lambda: [restore() for restore in restorers]
    if not isinstance(operand, Tensor):
        return lambda: operand
    # `torch.cond` refuses two views of one tensor, such as a stack's. Inductor drops the clone.
    flat = operand.reshape(-1).clone()
    # A tensor takes the sizes in. Inductor 2.13 fails on a dynamic size that turns out constant.
    outline = operand.new_empty((0, *operand.shape))
    return lambda: flat.view(outline.shape[1:])


class Clock:
    """The number of steps taken, which lives on the device, and what the host knows of it.

    Reading it from a GPU would drain the queue, so the host counts along. After a step that may
    have been skipped it knows only a range, and it looks up the outcome when that matters.
    """

    def __init__(self, count: Tensor) -> None:
        self.count = count
        self._possible: range | None = None
        self._outcome: tuple[Tensor, torch.cuda.Event] | None = None
        self._coming: tuple[Tensor, torch.cuda.Event] | None = None
        self.is_replayed = False  # a CUDA graph may take steps that the host does not see

    def due(self, period: int) -> Due:
        """Whether the coming step is one of 1, period + 1, and so on."""
        known = self.known_due(period)
        return (self.count % period == 0).reshape(()) if known is None else known

    def known_due(self, period: int) -> bool | None:
        """None if only the device may decide."""
        if is_recorded(self.count) or self.is_replayed:
            return None
        if not self.count.is_cuda:
            return int(self.count) % period == 0
        if self._possible is None:
            self._learn(self.count)
        elif self._outcome is not None and any(n % period == 0 for n in self._possible):
            count, arrived = self._outcome
            arrived.synchronize()
            self._learn(count)
        assert self._possible is not None
        return self._possible.start % period == 0

    def begin_step(self, skip: Tensor | None) -> None:
        """Ask for the step's outcome before its work is queued, so that the answer comes early."""
        if is_dynamo_compiling():
            return
        if self._possible is not None and (skip is not None or len(self._possible) > 1):
            taken = 1 if skip is None else ~skip.to(self.count.device)
            self._coming = None if self._is_captured() else self._request(self.count + taken)

    def end_step(self, skip: Tensor | None) -> None:
        if is_dynamo_compiling():
            return
        if self._is_captured():
            self.is_replayed, self._possible = True, None
        elif self._possible is not None:
            self._possible = range(self._possible.start + (skip is None), self._possible.stop + 1)
            if len(self._possible) > 1:
                self._outcome = self._coming or self._request(self.count)
        self._coming = None

    def _is_captured(self) -> bool:
        return is_capturing(self.count.device)

    def _request(self, count: Tensor) -> tuple[Tensor, "torch.cuda.Event"]:
        copy = count.to("cpu", non_blocking=True)
        return copy, torch.cuda.current_stream(count.device).record_event()

    def follow(self, count: Tensor) -> None:
        """The count has been moved, loaded, or raised by a compiled step."""
        self.count, self._possible = count, None

    def restart(self, calls: int) -> None:
        """This many steps have been taken or skipped."""

    def _learn(self, count: Tensor) -> None:
        steps = int(count)
        self._possible, self._outcome = range(steps, steps + 1), None


class HostClock(Clock):
    """For `specialize=True`. It counts skipped steps too, and so never asks the device."""

    def __init__(self, count: Tensor) -> None:
        super().__init__(count)
        self._calls, self.token = 0, torch_private.register(self)
        self._periods: list[int] = []
        # Traced code reads and sets only flags: a number would be compiled into the graph.
        self.has_stepped = self._captures_phase = False

    def calls(self) -> int:
        self._settle()
        return self._calls

    def restart(self, calls: int) -> None:
        self._calls, self.has_stepped = calls, False

    def phase(self, calls: int) -> tuple[bool, ...]:
        return tuple(calls % period == 0 for period in self._periods)

    def known_due(self, period: int) -> bool | None:
        self._note(period)
        if is_dynamo_compiling():
            self._settle()
            return None if self.has_stepped else getattr(self, f"_due_{period}")
        is_one_graph = self.is_replayed or (self._is_captured() and not self._captures_phase)
        return (
            None if is_one_graph or torch_private.is_intercepted() else self.calls() % period == 0
        )

    def end_step(self, skip: Tensor | None) -> None:
        if not is_dynamo_compiling():
            self.is_replayed |= self._is_captured() and not self._captures_phase
            self._calls += 1
            return
        self._settle()
        if self.has_stepped:
            self._refuse_another_step()
        self.has_stepped = True

    @contextmanager
    def capturing_phase(self) -> Iterator[None]:
        calls, self._captures_phase = self.calls(), True
        try:
            yield
        finally:
            self._calls, self._captures_phase = calls, False

    @torch_private.while_tracing
    def _refuse_another_step(self) -> None:
        raise RuntimeError("specialize=True allows one step in a compiled graph")

    @torch_private.while_tracing
    def _note(self, period: int) -> None:
        if period not in self._periods:
            self._periods.append(period)

    @torch_private.before_each_run
    def _settle(self) -> None:
        self.restart(self._calls + self.has_stepped)
        for period in self._periods:
            setattr(self, f"_due_{period}", self._calls % period == 0)
