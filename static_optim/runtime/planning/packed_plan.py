"""The plan of a step under `packed=True`, which keeps weights and gradients in their packs."""

import weakref
from typing import Any

import torch
from torch import Tensor

from static_optim import torch_private
from static_optim.program.packs import GRAD
from static_optim.program.slots import FixedGradients, Gradients
from static_optim.runtime.planning import packing
from static_optim.runtime.planning.plan import Plan, clear_gradients, outline

# The gradients that plans have made. Unlike a caller's, a later plan may keep or drop them.
_ours: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


class PackedPlan(Plan):
    """It adopts a gradient that has been replaced. Any other replacement takes a new plan."""

    def _pack(self, compiles: bool) -> None:
        self._dense([param.grad for param in self.params])
        self._packs = packing.pack_weights_and_state(self.slots, self.idle)
        for param in self.params:
            if not param.requires_grad and id(param.grad) in _ours:  # frozen since it was packed
                param.grad = None
        self._views: list[list[Tensor]] = []
        for pack, params in self._packs.items():
            views: list[Any] = [_ours.get(id(param.grad)) for param in params]
            if any(view is None for view in views) or not pack.adopt_buffer(GRAD, views):
                views = pack.new_views(GRAD, packing.gradient_dtype(params[0]))
                _ours.update({id(view): view for view in views})
            _adopt(params, views)
            self._views.append(views)

        self.packed = [slot.param for slot in self.slots if slot.pack is not None]
        self._unpacked = [slot.param for slot in self.slots if slot.pack is None] + self.idle
        self._gradient_buffers = [pack.buffers[GRAD] for pack in self._packs]
        self._buffers = [buffer for pack in self._packs for buffer in pack.buffers.values()]
        self._trained = [param.requires_grad for param in self.params + self.idle]
        self._views_unmoved = torch_private.address_check([v for own in self._views for v in own])
        self._is_all_packed = all(slot.pack and slot.pack.has_state for slot in self.slots)
        self._fingerprint = 0
        self._fixed: Gradients | None = None

    def gradients(self, groups: list[Any]) -> Gradients | None:
        if outline(groups) != self._outline:
            return None
        if (
            self._fingerprint
            and self._watch.fingerprint(groups, self._buffers) == self._fingerprint
        ):
            return self._fixed
        if self._trained != [param.requires_grad for param in self.params + self.idle]:
            return None
        if not self._views_unmoved() or (gradients := self._checked_gradients(groups)) is None:
            return None
        pairs = zip(self._packs, self._views, strict=True)
        if not (gradients.regular or all(pack.adopt_buffer(GRAD, views) for pack, views in pairs)):
            return None
        if sum(map(_adopt, self._packs.values(), self._views)):
            gradients = self._checked_gradients(groups)
        if gradients is None or not gradients.regular or not self._is_all_packed:
            return gradients
        self._fixed = self._fixed or Gradients(FixedGradients(gradients.tensors), True)
        self._fingerprint = self._watch and self._watch.fingerprint(groups, self._buffers)
        return self._fixed

    def traced_gradients(self, are_touched: bool) -> Gradients:
        if are_touched:
            return super().traced_gradients(are_touched)
        assert self.signature
        tensors: list[Tensor | None] = [None] * len(self.params)
        for index in self.cells.listed:
            tensors[index] = self.slots[index].param.grad
        return Gradients(tensors, True)

    def zero_grad(self, set_to_none: bool, are_touched: bool) -> None:
        if are_touched:
            clear_gradients(self.packed, False)
        else:
            for buffer in self._gradient_buffers:
                buffer.zero_()
        clear_gradients(self._unpacked, set_to_none)


def _adopt(params: list[Tensor], views: list[Tensor]) -> int:
    """Make the views the gradients again, and count the strays. Their memory may be DDP's."""
    strays = [pair for pair in zip(params, views, strict=True) if pair[0].grad is not pair[1]]
    given = {view: param.grad for param, view in strays if param.grad is not None}
    with torch.no_grad():
        if given:
            buffer = views[0].untyped_storage().data_ptr()  # which these writes will change
            sources = [
                g.clone() if g.untyped_storage().data_ptr() == buffer else g for g in given.values()
            ]
            torch._foreach_copy_(list(given), sources)
        if absent := [view for param, view in strays if param.grad is None]:
            torch._foreach_zero_(absent)
    for param, view in strays:
        param.grad = view
        torch_private.note_move()
    return len(strays)
