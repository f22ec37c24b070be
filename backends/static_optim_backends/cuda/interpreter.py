"""libdevice for Triton's interpreter, which lacks it. This rests on the interpreter's own types."""

import os
from collections.abc import Callable
from typing import Any

import torch


def is_on() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


class Library:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        function = getattr(torch, "round" if name == "rint" else name)

        def call(*operands: Any) -> Any:
            result = function(*(torch.tensor(each.handle.data) for each in operands)).numpy()
            like = max(operands, key=lambda each: len(each.shape))
            return type(like)(type(like.handle)(result, like.handle.dtype), like.type)

        return call
