"""Read the MLIR text that Cerebras's front end makes of a step."""

import re
from collections.abc import Iterator
from traceback import FrameSummary

_ARGUMENT = re.compile(r"%arg\d+: tensor<[^>]*> \{([^}]*)\}")
_NAME = re.compile(r'tf\.resource_name = "([^"]*)"')
_FRAME = re.compile(r'"([^"]*)"\("([^"]*)":(\d+):\d+\)')


def inputs_and_outputs(cirh: str) -> tuple[set[str], set[str]]:
    """The names of the tensors that a step reads, and of those that it hands to the next."""
    inputs, outputs = set(), set()
    for attributes in _ARGUMENT.findall(cirh):
        if name := _NAME.search(attributes):
            inputs.add(name[1])
            if "tf.aliasing_output" in attributes:
                outputs.add(name[1])
    return inputs, outputs


def operations(cirh: str) -> int:
    return len(re.findall(r'= "?cirh\.', cirh))


def stacks_through(function: str, mlir: str) -> Iterator[list[FrameSummary]]:
    """The Python stack, outermost first, of each operation that was made inside `function`."""
    for line in mlir.splitlines():
        if f'"{function}"(' in line:
            yield [
                FrameSummary(file, int(number), name, lookup_line=False)
                for name, file, number in reversed(_FRAME.findall(line))
            ]
