"""Rules built at random from every operator that kernels support, in every dtype.

The inputs lie on a coarse grid. Only results that are exact feed further operators, so a last-digit
difference between backends never meets a comparison or a rounding.
"""

import functools
import operator
import random

import torch

from static_optim.authoring import State
from tests.rules.examples import with_rule

SHAPE, RATE, MINUS_TWO = (5, 12), 0.5, -2
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
DTYPES = (torch.bool, *INTEGERS, *FLOATS)


def named(names, arity):
    return {name: (getattr(torch, name), arity) for name in names.split()}


EXACT = {
    **named("neg abs ceil floor trunc round frac sign sgn relu nan_to_num square clone", 1),
    **named("isnan isinf isfinite bitwise_not logical_not zeros_like ones_like", 1),
    **named("add sub rsub mul floor_divide remainder fmod minimum maximum fmin fmax", 2),
    **named("eq ne lt le gt ge clamp_min clamp_max bitwise_and bitwise_or bitwise_xor", 2),
    **named("logical_and logical_or logical_xor bitwise_left_shift bitwise_right_shift", 2),
    **named("addcmul clamp lerp", 3),
    "<<": (operator.lshift, 2),
    ">>": (operator.rshift, 2),
    "truncated": (functools.partial(torch.div, rounding_mode="trunc"), 2),
    "scaled": (functools.partial(torch.sub, alpha=3), 2),
    "where": (lambda x, y, z: torch.where(x > 0, y, z), 3),
    "masked_fill": (lambda x, y: x.masked_fill(y > 0, 1), 2),
    "full_like": (lambda x: torch.full_like(x, 1), 1),
    "signbit": (lambda x: torch.signbit(x.nan_to_num()), 1),
    "copysign": (lambda x, y: torch.copysign(x, y.nan_to_num() + 0.125), 2),
    **{f"to {dtype}": (lambda x, dtype=dtype: x.to(dtype), 1) for dtype in DTYPES},
}
ROUNDED = {
    **named("sqrt rsqrt reciprocal sigmoid exp exp2 expm1 log log2 log10 log1p erf erfc", 1),
    **named("sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh", 1),
    **named("div pow atan2 hypot", 2),
    "addcdiv": (lambda x, y, z: torch.addcdiv(x.abs(), y.abs(), z.abs()), 3),
}
AXES = [{}, dict(dim=0), dict(dim=1, keepdim=True), dict(dim=(0, 1), keepdim=True)]
EXACT_MATRIX = {
    **{
        f"{function.__name__} {axes}": (functools.partial(function, **axes), 1)
        for function in (torch.sum, torch.amax, torch.amin)
        for axes in AXES
    },
    "product": (lambda x, y: x @ y.T @ x.sign(), 2),
}
ROUNDED_MATRIX = {
    f"{function.__name__} {axes}": (lambda x, f=function, axes=axes: f(x.abs(), **axes), 1)
    for function in (torch.mean, torch.std, torch.var, torch.linalg.vector_norm)
    for axes in AXES
}
POINTWISE, MATRIX = EXACT | ROUNDED, EXACT_MATRIX | ROUNDED_MATRIX
COUNT = 16  # of rules, which between them give each operator a first operand of each dtype


def draw(dtype, generator):
    numbers = torch.randint(-12, 13, SHAPE, generator=generator)
    if not dtype.is_floating_point:
        return numbers.to(dtype) if dtype != torch.bool else numbers > 0
    numbers = numbers / 4
    if dtype != torch.float32:  # so that some sums are finite
        numbers[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    return numbers.to(dtype)


def is_on_the_grid(value):
    finite = value.double().nan_to_num(0, 0, 0)
    return bool(((finite * 4).frac() == 0).all() and finite.abs().max() <= 60)


def dtype_of(operand):
    return torch.as_tensor(operand).dtype


def is_defined(name, operands):
    """C leaves open what becomes of a number that does not fit, or of a shifted flag."""
    first = operands[0]
    if name.startswith("to ") and first.is_floating_point() and "int" in name:
        return bool(first.isfinite().all() and ("uint" not in name or first.min() >= 0))
    if ("shift" in name or name in "<<>>") and torch.bool in map(dtype_of, operands):
        return False
    if first.dtype in (torch.uint8, torch.bool) and any(each is MINUS_TWO for each in operands):
        return False
    if name == "product":  # CUDA has none of integers
        return first.is_floating_point()
    cuts = name in ("floor_divide", "truncated", "remainder", "fmod")
    return not cuts or bool((torch.as_tensor(operands[1]) != 0).all())


def inputs(param, grad, state, lr):
    return [state[str(dtype)].to(dtype) for dtype in DTYPES] + [param, grad, lr.float()]


class RandomRule:
    """`algorithm` keeps each result in its state. Its parameters must start as `examples` do."""

    def __init__(self, index):
        self.random, generator = random.Random(index), torch.Generator().manual_seed(index)
        state = {str(dtype): draw(dtype, generator) for dtype in DTYPES}
        self.examples = [(draw(torch.float32, generator), draw(torch.float32, generator))]
        self.examples.append(self.examples[0][::-1])
        self.values = [inputs(*example, state, torch.tensor(RATE)) for example in self.examples]
        self.usable, self.steps = list(range(len(self.values[0]))), []

        self.is_pointwise = index % 2 == 0
        pairs = [(name, dtype) for name in POINTWISE for dtype in DTYPES]
        random.Random(0).shuffle(pairs)
        pairs = pairs[index::COUNT]
        if not self.is_pointwise:
            others = [(name, dtype) for name in MATRIX for dtype in DTYPES[::4]]
            others += [(name, torch.float32) for name in MATRIX]
            pairs += others[index // 2 :: COUNT // 2]
        self.random.shuffle(pairs)
        for name, dtype in pairs:
            any(self.try_step(name, dtype) for _ in range(20))

        declared = {key: State(value, dtype=stored(value.dtype)) for key, value in state.items()}
        results = self.values[0][-len(self.steps) :]
        for (key, *_), value in zip(self.steps, results, strict=True):
            shape = None if value.shape == SHAPE else tuple(value.shape)
            declared[key] = State(shape=shape, dtype=stored(value.dtype))
        self.algorithm = with_rule(self.rule, **declared)

    def try_step(self, name, dtype):
        function, arity = (POINTWISE | MATRIX)[name]
        alike = [i for i in self.usable if self.values[0][i].dtype == dtype]
        choices = [[self.random.choice(alike)]]
        for _ in range(arity - 1):
            number = self.random.choice([2, MINUS_TWO, 4, 0.5, True])
            position = self.random.choice(self.random.choice([alike, self.usable]))
            choices.append(number if self.random.random() < 0.2 else [position])
        operands = [pick(choices, values) for values in self.values]
        try:
            results = [function(*own) for own in operands]
        except (RuntimeError, TypeError, AttributeError, IndexError):  # torch has no such form
            return False
        if not all(is_defined(name, own) for own in operands):
            return False
        exact = name in EXACT or name in EXACT_MATRIX
        if exact and all(map(is_on_the_grid, results)):
            self.usable.append(len(self.values[0]))
        for values, result in zip(self.values, results, strict=True):
            values.append(result)
        self.steps.append((f"{len(self.steps)}: {name} of {dtype}, {choices}", function, choices))
        return True

    def rule(self, param, grad, state, hp):
        values, results = inputs(param, grad, state, hp["lr"]), {}
        for key, function, choices in self.steps:
            values.append(function(*pick(choices, values)))
            results[key] = values[-1]
        return param, results

    def assert_same_results(self, actual, expected):
        """Takes the state of one parameter on two backends."""
        results = self.values[0][-len(self.steps) :]
        for (key, *_), result in zip(self.steps, results, strict=True):
            limits = torch.finfo(result.dtype) if result.is_floating_point() else None
            rtol, atol = (4 * limits.eps, limits.tiny) if limits else (0, 0)
            torch.testing.assert_close(
                actual[key].cpu(),
                expected[key].cpu(),
                **dict(rtol=rtol, atol=atol, equal_nan=True, msg=lambda text: f"{key}: {text}"),  # noqa: B023
            )


def pick(choices, values):
    return [values[choice[0]] if isinstance(choice, list) else choice for choice in choices]


def stored(dtype):
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


random_rule = functools.cache(RandomRule)
