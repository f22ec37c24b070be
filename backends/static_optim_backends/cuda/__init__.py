"""The eager-CUDA backend, and the only package that imports Triton.

It is handed rules and tensors, and knows no optimizer class.
"""

import torch

from static_optim.engine.dispatch import Choice
from static_optim.engine.memory import is_dense
from static_optim.engine.program import trace
from static_optim.engine.slots import Slot, Unsupported
from static_optim.rules.algorithm import Rule
from static_optim_backends.cuda.adafactor import AdafactorRunner
from static_optim_backends.cuda.codegen import generate
from static_optim_backends.cuda.fused import FusedRunner
from static_optim_backends.cuda.muon import MuonRunner
from static_optim_backends.cuda.sinkhorn import SinkhornRunner
from static_optim_backends.cuda.staged import StagedRunner

_HAND_TUNED: dict[str, type[StagedRunner]] = {
    "adafactor": AdafactorRunner,
    "muon": MuonRunner,
    "sinkhorn": SinkhornRunner,
}


def choose(slot: Slot, rule: Rule | None) -> tuple[Choice, str]:
    """The kernel for a slot and a description of it, or `Unsupported`."""
    param = slot.param
    if param.dtype == torch.float64:
        raise Unsupported("the kernels compute in float32, and it is float64")
    if not is_dense(param):
        raise Unsupported("its elements do not fill one stretch of memory")
    if param.ndim >= 2 and (name := getattr(rule or slot.rule, "kernel", None)):
        runner = _HAND_TUNED[name]
        dtypes = (param.dtype, *(tensor.dtype for tensor in slot.state.values()))
        settings = repr((slot.mirror.constants, slot.mirror.positions))
        key = (param.device, dtypes, settings, runner.matrices_of(slot), _own_shapes(slot))
        return Choice(runner, key), f"hand-written {name} kernels"
    program = trace(slot, rule or slot.rule, counts=rule is None)
    generate(program, param.dtype)  # refuses an operator that has no translation
    return Choice(FusedRunner, (param.device, program.identity)), "kernel generated from the rule"


def _own_shapes(slot: Slot) -> tuple[torch.Size, ...]:
    """Of the state that is not shaped like the parameter."""
    return tuple(t.shape for name, t in slot.state.items() if name not in slot.elementwise)
