"""Reads a YAML file as plain data, within limits. The only module that imports yaml."""

import json
import os
from typing import Any

from static_optim.config.node import MAX_DEPTH, ConfigError

try:
    import yaml
except ImportError as error:
    raise ImportError("reading a config file needs PyYAML: pip install pyyaml") from error

MAX_BYTES = 2**20
MAX_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    """Checks each node as it is parsed, so that an oversized document is never built."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._values = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node: Any = super().compose_node(parent, index)
            if node not in self._sizes:
                raise _problem(f"the alias *{event.anchor} is inside its own anchor", event)
            self._count(self._sizes[node], event)
            return node

        if self._depth > MAX_DEPTH:
            raise _problem(f"nested more than {MAX_DEPTH} levels deep", event)
        before = self._values
        self._count(1, event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._sizes[node] = self._values - before
        if isinstance(node, yaml.MappingNode):
            _refuse_duplicates(node)
        return node

    def _count(self, values: int, event: yaml.Event) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise _problem(f"more than {MAX_VALUES:,} values, with aliases expanded", event)


def _problem(text: str, where: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=where.start_mark)


def _refuse_duplicates(mapping: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in lines:
                raise _problem(f"duplicate key {key.value!r}, also on line {lines[key.value]}", key)
            lines[key.value] = key.start_mark.line + 1


def _decode(data: bytes) -> str:
    # Every key and value that matters is ASCII, so a comment in a Windows code page does no harm.
    text = data.decode(json.detect_encoding(data), errors="replace")
    # YAML refuses the spaces of text pasted from a web page, and the tabs that JSON allows.
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    return text.replace("\t", " ") if text.lstrip().startswith("{") else text


def load(path: str | os.PathLike[str]) -> Any:
    """The file's one document."""
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: larger than the limit of {MAX_BYTES:,} bytes")
    try:
        documents = [one for one in yaml.load_all(_decode(data), _Loader) if one is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ": ".join(filter(None, [error.context, error.problem]))
        raise ConfigError(f"{path}{line}: {problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path}: not a YAML file: {error}") from error
    if len(documents) != 1:
        raise ConfigError(f"{path}: expected one YAML document, found {len(documents)}")
    return documents[0]
