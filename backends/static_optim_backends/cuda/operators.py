"""Each of torch's pointwise operators as a Triton expression."""

import math
from collections.abc import Callable
from typing import Any

import torch

from static_optim.program.graph import Node, Unsupported

_NUMBERS = "uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
DTYPES = {getattr(torch, name): f"tl.{name}" for name in _NUMBERS.split()} | {torch.bool: "tl.int1"}


def _times(factor: str | None, x: str) -> str:
    return x if factor is None else f"{factor} * {x}"


def _clamp(x: str, min: str | None = None, max: str | None = None) -> str:
    floored = x if min is None else f"maximum({x}, {min})"
    return floored if max is None else f"minimum({floored}, {max})"


def _divide(a: str, b: str, rounding_mode: str | None = None) -> str:
    functions = {None: "divide", "floor": "floor_divide", "trunc": "truncated_divide"}
    return f"{functions[rounding_mode]}({a}, {b})"


def _library(name: str) -> Callable[..., str]:
    return lambda *operands: f"libdevice.{name}({', '.join(operands)})"


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FLAG = "({} != 0).to(tl.int32)"
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_LIBRARY = "acos acosh asin asinh atan atan2 atanh copysign cos cosh erf erfc exp exp2 expm1 hypot"
_LIBRARY += " log log10 log1p log2 sin sinh tan tanh"

# Operands arrive as source text, already in the dtype that torch would compute in.
OPERATORS: dict[str, Callable[..., str]] = {
    "add": lambda a, b, alpha=None: f"{a} + {_times(alpha, b)}",
    "sub": lambda a, b, alpha=None: f"{a} - {_times(alpha, b)}",
    "rsub": lambda a, b, alpha=None: f"{b} - {_times(alpha, a)}",
    "mul": "{} * {}".format,
    "div": _divide,
    "floor_divide": "floor_divide({}, {})".format,
    "remainder": "remainder({}, {})".format,
    "fmod": "truncated_remainder({}, {})".format,
    "addcmul": lambda x, a, b, value=None: f"{x} + {_times(value, a)} * {b}",
    "addcdiv": lambda x, a, b, value=None: f"{x} + divide({_times(value, a)}, {b})",
    "lerp": "tl.where({2} < 0.5, {0} + {2} * ({1} - {0}), {1} - (1 - {2}) * ({1} - {0}))".format,
    "pow": "power({}, {})".format,
    "neg": "negative({})".format,
    "abs": "tl.abs({})".format,
    "sqrt": "sqrt({})".format,
    "rsqrt": "reciprocal(sqrt({}))".format,
    "reciprocal": "reciprocal({})".format,
    "sigmoid": "reciprocal(1 + libdevice.exp(-{}))".format,
    **{name: _library(name) for name in _LIBRARY.split()},
    **{name: _library(name) for name in ("ceil", "floor", "trunc")},
    "round": _library("rint"),
    "frac": "{0} - libdevice.trunc({0})".format,
    **dict.fromkeys(("sign", "sgn"), "tl.where({0} > 0, 1, tl.where({0} < 0, -1, 0))".format),
    "relu": "tl.where({0} < 0, 0, {0})".format,
    "minimum": "minimum({}, {})".format,
    "maximum": "maximum({}, {})".format,
    "fmin": "tl.where({1} != {1}, {0}, tl.where({0} < {1}, {0}, {1}))".format,
    "fmax": "tl.where({1} != {1}, {0}, tl.where({0} > {1}, {0}, {1}))".format,
    **dict.fromkeys(("clamp", "clamp_min"), _clamp),
    "clamp_max": lambda a, b: _clamp(a, max=b),
    "nan_to_num": "without_specials({}, {}, {}, {})".format,
    "where": "tl.where({} != 0, {}, {})".format,
    "masked_fill": "tl.where({1} != 0, {2}, {0})".format,
    **{name: f"{{}} {symbol} {{}}".format for name, symbol in _COMPARISONS.items()},
    "isnan": "{0} != {0}".format,
    "isinf": 'tl.abs({}.to(tl.float64)) == float("inf")'.format,
    "signbit": "libdevice.copysign(tl.full((), 1, tl.float64), {}.to(tl.float64)) < 0".format,
    **{f"bitwise_{name}": f"{{}} {symbol} {{}}".format for name, symbol in _BITWISE.items()},
    **{f"logical_{name}": f"{_FLAG} {s} {_FLAG}".format for name, s in _BITWISE.items()},
    "bitwise_not": "~{}".format,
    "logical_not": "{} == 0".format,
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), "shift_left({}, {})".format),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), "shift_right({}, {})".format),
    **dict.fromkeys(("_to_copy", "clone", "expand", "scalar_tensor", "full_like"), "{}".format),
    **{
        name: f"{name}({{}})".format
        for name in ("nearest_bfloat16", "rough_reciprocal", "rough_sqrt")
    },
}

# Beside 8-bit state, the last bit of these is not worth a fifth of the kernel's work.
_ROUGH: dict[str, Callable[..., str]] = {
    "div": "{} * rough_reciprocal({})".format,
    "sqrt": "rough_sqrt({})".format,
}

# These take their operands in the dtype that the operands share, and not in the result's.
_TESTS = (*_COMPARISONS, "isnan", "isinf", "signbit", *(n for n in OPERATORS if "logical" in n))
_PLACEMENT = ("dtype", "device", "layout", "non_blocking")


def expression(
    node: Node,
    name_of: Callable[[Node], str],
    number: Callable[[Any, str], str],
    rough: bool = False,
) -> str:
    """The source of a pointwise node. `number` writes a constant of some Triton type."""
    name, args = _plain_form(node)
    if name in ("as_bits", "from_bits"):
        return f"{name_of(args[0])}.to({DTYPES[node.dtype]}, bitcast=True)"
    working = working_dtype(node)
    operators = (
        OPERATORS | _ROUGH if rough and working == torch.float32 and not node.kwargs else OPERATORS
    )

    def operand(value: Any) -> str | None:
        if isinstance(value, Node):
            return cast(name_of(value), value.dtype, working)
        if isinstance(value, bool | int) and not working.is_floating_point:
            limits = torch.iinfo(working)
            if not limits.min <= value <= limits.max:
                raise Unsupported(
                    f"the rule uses {node.op} on {value}, which {working} cannot hold"
                )
        return number(value, DTYPES[working]) if isinstance(value, bool | int | float) else value

    try:
        keywords = {key: operand(v) for key, v in node.kwargs.items() if key not in _PLACEMENT}
        result = f"({operators[name](*map(operand, args), **keywords)})"
    except (KeyError, TypeError, IndexError):
        raise Unsupported(f"the rule uses {node.op}, which has no Triton translation") from None
    if node.dtype == torch.bool:
        return f"({result} != 0)"
    return cast(f"{result}.to({DTYPES[working]})", working, node.dtype)


def literal(value: Any, dtype: str) -> str:
    if dtype.startswith("tl.float"):
        value = repr(float(value)) if math.isfinite(value) else f'float("{value}")'
        minus_zero = value == "-0.0"
        return f"negative({literal(0, dtype)})" if minus_zero else f"tl.full((), {value}, {dtype})"
    return f"tl.full((), {int(value)}, {dtype})"


def cast(source: str, given: torch.dtype, wanted: torch.dtype) -> str:
    return source if given == wanted else f"{source}.to({DTYPES[wanted]})"


def working_dtype(node: Node) -> torch.dtype:
    """As in torch, 16-bit floats are computed in float32. Flags are, here, small integers."""
    name, dtype = _plain_form(node)[0], node.dtype
    if name in _TESTS or (name == "_to_copy" and dtype == torch.bool):
        first, *others = (
            torch.empty(each.shape, dtype=each.dtype, device="meta")
            if isinstance(each, Node)
            else each
            for each in node.args
        )
        dtype = torch.result_type(first, others[0]) if others else first.dtype
    halves = (torch.float16, torch.bfloat16)
    return torch.float32 if dtype in halves else torch.int32 if dtype == torch.bool else dtype


def _plain_form(node: Node) -> tuple[str, tuple[Any, ...]]:
    """The entry of `OPERATORS` that computes the node, and all its operands."""
    name, args = getattr(node.op, "overloadpacket", node.op).__name__, node.args
    if name == "pow" and not isinstance(args[1], Node) and args[1] in (2, 0.5, -0.5):
        return {2: "mul", 0.5: "sqrt", -0.5: "rsqrt"}[args[1]], args[:1] * (1 + (args[1] == 2))
    if name in ("zeros_like", "ones_like", "full_like"):
        return "full_like", args[1:] or (name == "ones_like",)
    if name == "bitwise_not" and node.dtype == torch.bool:
        return "logical_not", args
    rounds = name in ("ceil", "floor", "trunc", "round", "nan_to_num")
    if name == "expand" or (rounds and not node.dtype.is_floating_point):
        return "clone", args[:1]
    if name == "nan_to_num":
        limits, given = torch.finfo(node.dtype), (*args[1:], None, None, None)
        pairs = zip(given, (0.0, limits.max, limits.min), strict=False)
        return name, (args[0], *(default if value is None else value for value, default in pairs))
    return name, args
