"""The eager-CUDA backend, and the only package that imports Triton.

It is handed rules and tensors, and knows no optimizer class.
"""

import torch

from static_optim.engine.dispatch import Choice
from static_optim.engine.program import trace
from static_optim.engine.slots import Rule, Slot, Unsupported
from static_optim.state import is_dense
from static_optim_backends.cuda.codegen import generate
from static_optim_backends.cuda.fused import FusedRunner
from static_optim_backends.cuda.muon import MuonRunner
from static_optim_backends.cuda.sinkhorn import SinkhornRunner

_HAND_TUNED = {"muon": MuonRunner, "sinkhorn": SinkhornRunner}


def choose(slot: Slot, rule: Rule | None) -> tuple[Choice, str]:
    """The kernel for a slot and a description of it, or `Unsupported`."""
    param = slot.param
    if param.dtype == torch.float64:
        raise Unsupported("the kernels compute in float32, and it is float64")
    if not is_dense(param):
        raise Unsupported("its elements do not fill one stretch of memory")
    if name := getattr(rule or slot.rule, "kernel", None):
        runner = _HAND_TUNED[name]
        dtypes = (param.dtype, *(tensor.dtype for tensor in slot.state.values()))
        key = (param.device, dtypes, repr(slot.mirror.constants), runner.matrices_of(slot))
        return Choice(runner, key), f"hand-written {name} kernels"
    program = trace(slot, rule or slot.rule, counts=rule is None)
    generate(program, param.dtype)  # refuses an operator that has no translation
    return Choice(FusedRunner, (param.device, program.identity)), "kernel generated from the rule"
