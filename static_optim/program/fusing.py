"""Products that only a sum reads, folded into torch's operators that take one pass for both."""

import functools
from collections import Counter
from collections.abc import Callable

import torch

from static_optim.program.graph import Kind, Node, Program, Source, aten

FACTORS = {torch.add: "alpha", torch.lerp: "weight", torch.addcmul: "value", torch.addcdiv: "value"}
"""The fused operators, and the keyword under which each takes a number."""


@functools.lru_cache(maxsize=256)
def fused(program: Program, dtype: torch.dtype) -> Program:
    """`y + s x`, `y + s a b` and `y + s a / b`, where `s` is one number for the whole tensor."""
    readers = Counter([x for node in program.nodes for x in node.operands])
    readers.update(program.outputs.values())

    def is_elements(value: object) -> bool:
        return isinstance(value, Node) and not value.per_tensor and value.dtype == dtype

    def can_fold(node: Node, op: object) -> bool:
        return is_elements(node) and node.op is op and readers[node] == 1 and not node.kwargs

    def scaled(node: Node) -> tuple[Node, Node] | None:
        for number, rest in (node.args, node.args[::-1]) if can_fold(node, aten.mul.Tensor) else ():
            is_number = (
                isinstance(number, Node) and number.per_tensor and number.op != Source("multiplier")
            )
            if is_number and number.dtype.is_floating_point and is_elements(rest):
                return number, rest
        return None

    def fold(term: Node) -> tuple[Callable[..., torch.Tensor], Node, tuple[Node, ...]] | None:
        if pair := scaled(term):
            number, rest = pair
            for op, function in (
                (aten.mul.Tensor, torch.addcmul),
                (aten.div.Tensor, torch.addcdiv),
            ):
                if can_fold(rest, op) and all(map(is_elements, rest.args)):
                    return function, number, rest.args
            return torch.add, number, (rest,)
        is_product = can_fold(term, aten.mul.Tensor) and all(map(is_elements, term.args))
        if is_product and (pair := scaled(term.args[0])):
            return torch.addcmul, pair[0], (pair[1], term.args[1])
        return None

    def average(node: Node) -> tuple[Node, ...] | None:
        """The operands of `lerp`, if the node is `s x + (1 - s) y`."""
        old, new = map(scaled, node.args)
        if node.op is aten.add.Tensor and old and new and new[0].op is aten.rsub.Scalar:
            return (old[1], new[1], new[0]) if new[0].args == (old[0], 1) else None
        return None

    def rewrite(node: Node, new: Callable[[Node], Node]) -> Node:
        is_sum = node.op in (aten.add.Tensor, aten.sub.Tensor) and not node.kwargs
        if not (is_sum and all(map(is_elements, node.args)) and (found := fold(node.args[1]))):
            return node.over(new)
        if found[0] is torch.add and (ends := average(node)):
            *tensors, weight = map(new, ends)
            keyword = {"weight": weight}
            return Node(
                Kind.POINTWISE, torch.lerp, tuple(tensors), node.shape, dtype, False, keyword
            )
        function, number, operands = found[0], new(found[1]), map(new, (node.args[0], *found[2]))
        if node.op is aten.sub.Tensor:
            number = Node(Kind.POINTWISE, aten.neg.default, (number,), (), number.dtype, True)
        keyword = {FACTORS[function]: number}
        return Node(Kind.POINTWISE, function, tuple(operands), node.shape, dtype, False, keyword)

    return program.rewritten(rewrite)
