"""Each torch operator as a Triton expression."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from static_optim.engine.program import Program, dtype_of
from static_optim.engine.slots import Unsupported

DTYPES = {
    torch.bool: "tl.int1",
    torch.int32: "tl.int32",
    torch.int64: "tl.int64",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
}


def _times(factor: str | None, x: str) -> str:
    return x if factor is None else f"{factor} * {x}"


def _clamp(x: str, min: str | None = None, max: str | None = None) -> str:
    floored = x if min is None else f"maximum({x}, {min})"
    return floored if max is None else f"minimum({floored}, {max})"


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

# Operands arrive as source text, already in the dtype that torch would compute in.
OPERATORS: dict[str, Callable[..., str]] = {
    "add": lambda a, b, alpha=None: f"{a} + {_times(alpha, b)}",
    "sub": lambda a, b, alpha=None: f"{a} - {_times(alpha, b)}",
    "rsub": lambda a, b, alpha=None: f"{b} - {_times(alpha, a)}",
    "mul": lambda a, b: f"{a} * {b}",
    "div": lambda a, b: f"divide({a}, {b})",
    "addcmul": lambda x, a, b, value=None: f"{x} + {_times(value, a)} * {b}",
    "addcdiv": lambda x, a, b, value=None: f"{x} + {_times(value, f'divide({a}, {b})')}",
    "lerp": lambda a, b, weight: f"{a} + {weight} * ({b} - {a})",
    "remainder": lambda a, b: f"remainder({a}, {b})",
    "pow": lambda a, b: f"power({a}, {b})",
    "square": lambda a: f"{a} * {a}",
    "neg": lambda a: f"-{a}",
    "sqrt": lambda a: f"sqrt({a})",
    "rsqrt": lambda a: f"1.0 / sqrt({a})",
    "reciprocal": lambda a: f"1.0 / {a}",
    # In float64 the naive forms keep more than float32's accuracy near zero.
    "expm1": lambda a: f"tl.exp({a}.to(tl.float64)) - 1",
    "log1p": lambda a: f"tl.log({a}.to(tl.float64) + 1)",
    "tanh": lambda a: f"1 - 2 / (tl.exp(2 * {a}.to(tl.float64)) + 1)",
    "sign": lambda a: f"tl.where({a} > 0, 1, tl.where({a} < 0, -1, 0))",
    **{name: f"tl.{name}({{}})".format for name in ("abs", "ceil", "exp", "floor", "log")},
    "minimum": lambda a, b: _clamp(a, max=b),
    "maximum": _clamp,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda a, b: _clamp(a, max=b),
    "where": lambda condition, a, b: f"tl.where({condition} != 0, {a}, {b})",
    "masked_fill": lambda a, condition, b: f"tl.where({condition} != 0, {b}, {a})",
    **{name: f"{{}} {symbol} {{}}".format for name, symbol in _COMPARISONS.items()},
    "isnan": lambda a: f"{a} != {a}",
    **dict.fromkeys(("bitwise_and", "logical_and"), "{} & {}".format),
    **dict.fromkeys(("bitwise_or", "logical_or"), "{} | {}".format),
    **dict.fromkeys(("bitwise_not", "logical_not"), "~{}".format),
    **dict.fromkeys(("_to_copy", "alias", "clone", "detach", "scalar_tensor"), "{}".format),
    "zeros_like": lambda a: f"tl.zeros_like({a})",
    "ones_like": lambda a: f"tl.zeros_like({a}) + 1",
    "full_like": lambda a, value: f"tl.zeros_like({a}) + {value}",
}

_PLACEMENT = ("dtype", "device", "layout", "pin_memory", "memory_format")


def expression(node: fx.Node, program: Program) -> str:
    """The source of `node`, which names each operand by its name in the graph."""
    name, args = node.target.overloadpacket.__name__, node.args  # type: ignore[union-attr]
    if name == "pow" and not isinstance(args[1], fx.Node) and args[1] in (2, 0.5):
        name, args = "square" if args[1] == 2 else "sqrt", args[:1]
    result = dtype_of(node)
    working = _operand_dtype(node, program) if name in (*_COMPARISONS, "isnan") else result
    if working in (torch.float16, torch.bfloat16):
        working = torch.float32

    def operand(value: Any) -> str | None:
        if isinstance(value, fx.Node):
            if dtype_of(value) == working:
                return value.name
            cast = f"({value.name} != 0)" if working == torch.bool else value.name
            return f"{cast}.to({DTYPES[working]})"
        if value is None:
            return None
        number = repr(value) if math.isfinite(value) else f'float("{value}")'
        return f"tl.full((), {number}, {DTYPES[working]})"

    try:
        keywords = {key: operand(v) for key, v in node.kwargs.items() if key not in _PLACEMENT}
        return f"({OPERATORS[name](*map(operand, args), **keywords)}).to({DTYPES[result]})"
    except (KeyError, TypeError):
        raise Unsupported(f"the rule uses {node.target}, which has no Triton translation") from None


def _operand_dtype(node: fx.Node, program: Program) -> torch.dtype:
    """The dtype in which torch compares the node's operands."""

    def example(value: Any) -> Any:
        if not isinstance(value, fx.Node):
            return value
        return torch.empty((1,) if value in program.varying else (), dtype=dtype_of(value))

    first, *others = map(example, node.args)
    return torch.result_type(first, others[0]) if others else first.dtype
