"""Constructor signatures that ModelZoo can turn into the schema of a YAML block.

It builds a schema for every optimizer at once, so one annotation that it cannot read would break
the configs of its own optimizers too.
"""

import functools
import inspect
import operator
import types
from inspect import Parameter
from typing import Any, Literal, Union, get_args, get_origin

import torch
from torch.optim.optimizer import ParamsT

from static_optim.options import Configuration
from static_optim.rules.algorithm import parts_of

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}


def yaml_signature(algorithm: type) -> inspect.Signature:
    """That of `algorithm.__init__`, with `**options` spelled out and only YAML's types."""
    first, *settings = inspect.signature(algorithm).parameters.values()
    by_name = {setting.name: setting for setting in settings}
    for setting in settings:
        if setting.kind is Parameter.VAR_KEYWORD:
            del by_name[setting.name]
            for name, option in inspect.signature(Configuration).parameters.items():
                by_name.setdefault(name, option.replace(kind=Parameter.KEYWORD_ONLY))
    for name, value in (pair for part in parts_of(algorithm) for pair in part.defaults.items()):
        by_name[name] = Parameter(name, Parameter.KEYWORD_ONLY, default=value, annotation=Any)
    by_name["place_products"] = Parameter(
        "place_products", Parameter.KEYWORD_ONLY, default=True, annotation=bool
    )
    return inspect.Signature(
        [
            Parameter("self", first.kind),
            Parameter("params", first.kind, annotation=ParamsT),
            *(each.replace(annotation=_yaml_type(each.annotation)) for each in by_name.values()),
        ]
    )


def _yaml_type(annotation: Any) -> Any:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType):
        kept = [_yaml_type(part) for part in parts if part is not torch.Tensor]
        return Any if Any in kept else functools.reduce(operator.or_, kept)
    if origin in (tuple, list):
        return origin[tuple(part if part is ... else _yaml_type(part) for part in parts)]
    if annotation is torch.dtype:
        return Literal["float32", "bfloat16", "int8"]
    if origin is Literal or annotation in (bool, int, float, str, type(None)):
        return annotation
    return Any  # the constructor checks it
