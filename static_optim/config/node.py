"""A value in a config that knows its path, so that every complaint can name it."""

import difflib
import math
import reprlib
import typing
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union

import torch

MAX_DEPTH = 32
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}


class ConfigError(ValueError):
    """A config cannot be used. The message starts with the place at fault."""


class ConfigWarning(UserWarning):
    """Part of a config has no effect, or not the effect that its author would expect."""


def spelling(name: object, names: Collection[str]) -> str | None:
    """The one of `names` that equals `name` apart from case."""
    return next((valid for valid in names if valid.lower() == str(name).lower()), None)


def nearest(name: object, names: Collection[str], cutoff: float = 0.0) -> str | None:
    """The one of `names` that is most like `name`, if their likeness (0 to 1) reaches `cutoff`."""
    close = difflib.get_close_matches(str(name).lower(), [n.lower() for n in names], 1, cutoff)
    return spelling(close[0], names) if close else None


@dataclass(frozen=True)
class Node:
    value: Any
    path: str = ""
    depth: int = 0

    def fail(self, problem: str) -> NoReturn:
        raise ConfigError(f"{self.path or 'config'}: {problem}")

    def warn(self, problem: str) -> None:
        warnings.warn(f"{self.path or 'config'}: {problem}", ConfigWarning, stacklevel=2)

    @contextmanager
    def blame(self) -> Iterator[None]:
        """Reports a constructor's complaint as a fault of this node."""
        try:
            yield
        except ConfigError:
            raise
        except (ValueError, TypeError) as error:
            raise ConfigError(f"{self.path or 'config'}: {error}") from error

    def choose(self, name: object, names: Collection[str], kind: str) -> str:
        """The valid spelling of `name`, or an error that offers the nearest."""
        if (valid := spelling(name, names)) is None:
            close = nearest(name, names, cutoff=0.3)
            hint = f"the nearest valid name is {close!r}" if close else f"expected {list(names)}"
            self.fail(f"unknown {kind} {name!r}; {hint}")
        return valid

    def entries(self) -> dict[str, "Node"]:
        """A mapping's children. An empty block has none."""
        if not isinstance(self.value, Mapping | None):
            self.fail(f"expected keys with values, got {self._summary()}")
        children = {}
        seen = set()
        for key, value in (self.value or {}).items():
            name = str(key)
            children[name] = self._child(value, f".{name}" if self.path else name)
            if name.lower() in seen:
                children[name].fail("duplicate key (case makes no difference)")
            seen.add(name.lower())
        return children

    def fields(self, names: Collection[str]) -> dict[str, "Node"]:
        """A mapping's children under their valid spellings. Any other key is an error."""
        return {child.choose(key, names, "key"): child for key, child in self.entries().items()}

    def get(self, name: str) -> "Node | None":
        """The child called `name`, in any case, unless it is absent or empty."""
        entries = self.entries()
        key = spelling(name, entries)
        return entries[key] if key and entries[key].value is not None else None

    def without(self, *names: str) -> "Node":
        rest = {key: n.value for key, n in self.entries().items() if not spelling(key, names)}
        return Node(rest, self.path, self.depth)

    def items(self) -> list["Node"]:
        """A list's children. A lone value stands for a list of one."""
        if not isinstance(self.value, list | tuple):
            return [self]
        return [self._child(value, f"[{index}]") for index, value in enumerate(self.value)]

    def named_block(self, kind: str) -> tuple[str, "Node"]:
        """Splits `Name: {arguments}`, or a bare `Name`."""
        if isinstance(self.value, str):
            return self.value, Node(None, self.path, self.depth)
        entries = self.entries()
        if len(entries) != 1:
            self.fail(f"expected one {kind} name with its arguments under it, got {list(entries)}")
        return next(iter(entries.items()))

    def read(self, annotation: Any) -> Any:
        """The value as the type that an argument is annotated with."""
        origin, options = typing.get_origin(annotation), typing.get_args(annotation)
        if origin in (Union, UnionType):
            if self.value is None and NoneType in options:
                return None
            for option in options:
                with suppress(ConfigError):
                    return self.read(option)
            return self.read(options[0])  # Raises, with the complaint about the main type.
        if origin is Literal:
            choices = {str(option): option for option in options}
            whole = isinstance(options[0], int)
            return choices[self.choose(self.read(int) if whole else self.value, choices, "value")]
        if origin is tuple and ... not in options:
            if len(self.items()) != len(options):
                self.fail(f"expected a list of {len(options)} values, got {self._summary()}")
            return tuple(item.read(kind) for item, kind in zip(self.items(), options, strict=True))
        if origin in (tuple, list, Sequence):
            return tuple(item.read(options[0]) for item in self.items())
        if origin in (dict, Mapping):
            return {key: child.read(options[1]) for key, child in self.entries().items()}
        if annotation is torch.dtype:
            return _DTYPES[self.choose(self.read(str).removeprefix("torch."), _DTYPES, "dtype")]
        if annotation is bool:
            return self._flag()
        if annotation in (int, float):
            return self._number(annotation)
        if annotation is Any:
            return self._guess()
        if annotation is not str or not isinstance(self.value, str):
            self.fail(
                f"expected {getattr(annotation, '__name__', annotation)}, got {self._summary()}"
            )
        return self.value

    def _guess(self) -> Any:
        if isinstance(self.value, list | tuple):
            return self.read(tuple[Any, ...])
        return self.read(int | float | bool | str) if isinstance(self.value, str) else self.value

    def _flag(self) -> bool:
        word = str(self.value).strip().lower() if isinstance(self.value, str | int) else None
        if word not in (*_TRUE, *_FALSE):
            self.fail(f"expected true or false, got {self._summary()}")
        return word in _TRUE

    def _number(self, kind: type) -> float:
        # Strings count, because YAML 1.1 reads 2e-4 as one and people quote numbers.
        number = math.nan
        if isinstance(self.value, Real | str) and not isinstance(self.value, bool):
            with suppress(ValueError, OverflowError):
                number = float(self.value)
        is_measuring = self.path.lower().endswith("max_grad_norm") and number == math.inf
        if not (math.isfinite(number) or is_measuring):
            self.fail(f"expected a finite number such as 0.001 or 1e-3, got {self._summary()}")
        if kind is int and not number.is_integer():
            self.fail(f"expected a whole number, got {self._summary()}")
        return kind(number)

    def _child(self, value: Any, suffix: str) -> "Node":
        if self.depth >= MAX_DEPTH:
            self.fail(f"nested more than {MAX_DEPTH} levels deep")
        return Node(value, self.path + suffix, self.depth + 1)

    def _summary(self) -> str:
        return "nothing" if self.value is None else reprlib.repr(self.value)
