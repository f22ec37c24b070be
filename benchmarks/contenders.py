"""The algorithms that are timed, and who else implements each."""

import importlib
import importlib.util
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

import static_optim
from benchmarks.workloads import EMBEDDINGS, HIDDEN_MATRICES, MODELS, Shapes

Factory = Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer]

# For each precision: the weights' dtype, and our options for as many bytes of state as the peers.
PRECISIONS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "float32": (torch.float32, {}),
    "bfloat16": (torch.bfloat16, dict(state_dtype=torch.bfloat16, compensate=False)),
    "compensated": (torch.bfloat16, dict(state_dtype=torch.bfloat16)),
    "int8": (torch.bfloat16, dict(state_dtype=torch.int8)),
}
EIGHT_BIT_ADAMW = {
    "flashoptim": "flashoptim:FlashAdamW",
    "torchao": "torchao.optim:AdamW8bit",
    "bitsandbytes": "bitsandbytes.optim:AdamW8bit",
}


@dataclass
class Algorithm:
    name: str
    passes: int | None  # the fewest reads and writes of each element that a step needs
    settings: dict[str, Any] = field(default_factory=dict)
    others: tuple[str, ...] = ()  # "module:Class"
    workloads: dict[str, Shapes] = field(default_factory=lambda: MODELS)

    def ours(self, precision: str, **options: Any) -> Factory:
        options = dict(lr=1e-3) | self.settings | PRECISIONS[precision][1] | options
        return partial(getattr(static_optim, self.name), **options)

    def peers(self, precision: str) -> dict[str, Factory]:
        """Those that are installed. A name that ends in "compiled" costs a minute or more."""
        peers: dict[str, Factory] = {}
        settings = dict(lr=1e-3) | {k: v for k, v in self.settings.items() if k != "bs"}
        if precision == "int8":
            installed = filter(
                importlib.util.find_spec, EIGHT_BIT_ADAMW if self.name == "AdamW" else ()
            )
            return {
                name: partial(imported, EIGHT_BIT_ADAMW[name], **settings) for name in installed
            }
        if precision != "compensated" and (stock := getattr(torch.optim, self.name, None)):
            flags = [f for f in ("fused", "foreach") if f in inspect.signature(stock).parameters]
            peers = {f"torch {f}": partial(stock, **settings, **{f: True}) for f in flags}
            peers = peers or {"torch": partial(stock, **settings)}
            peers["torch compiled"] = partial(compiled, stock, **settings)
        for module, name in (other.split(":") for other in self.others):
            package = module.split(".")[0]
            if importlib.util.find_spec(package) is None:
                continue
            make = partial(getattr(importlib.import_module(module), name), **settings)
            if package == "optimi":
                peers[package] = partial(make, triton=True, kahan_sum=precision == "compensated")
            elif precision == "compensated":
                continue
            elif package == "heavyball":
                peers["heavyball compiled"] = partial(
                    make, storage_dtype=precision, consume_grad=False
                )
            elif package == "dion":
                peers["dion compiled"] = partial(make, nesterov=True, use_triton=True)
            elif (package, name) == ("pytorch_optimizer", "Muon"):
                peers[package] = lambda params, make=make: make(
                    [dict(params=params, use_muon=True)]
                )
            else:
                peers[package] = make
        return peers


def imported(path: str, params: list, **settings: Any) -> torch.optim.Optimizer:
    return pkgutil.resolve_name(path)(params, **settings)


def compiled(stock: type, params: list, lr: float, **settings: Any) -> torch.optim.Optimizer:
    """torch's recipe for a compiled step, with a tensor rate so that schedules don't recompile."""
    optimizer = stock(params, lr=torch.tensor(lr, device=params[0].device), **settings)
    step = optimizer.step
    optimizer.compiled_step = torch.compile(lambda: step())
    return optimizer


ALGORITHMS = {
    "AdamW": Algorithm(
        "AdamW", 7, {}, ("optimi:AdamW", "heavyball:AdamW", "timm.optim:AdamWLegacy")
    ),
    "Lamb": Algorithm("Lamb", 10, {}, ("pytorch_optimizer:Lamb", "timm.optim:Lamb")),
    "SophiaG": Algorithm("SophiaG", 6, dict(bs=512)),
    "ASGD": Algorithm("ASGD", 5),
    "SGD": Algorithm("SGD", 3, {}, ("optimi:SGD",)),
    "SGD-momentum": Algorithm("SGD", 5, dict(momentum=0.9), ("optimi:SGD",)),
    "Adam": Algorithm("Adam", 7, {}, ("optimi:Adam",)),
    "Adamax": Algorithm("Adamax", 7),
    "NAdam": Algorithm("NAdam", 7),
    "RAdam": Algorithm("RAdam", 7, {}, ("optimi:RAdam",)),
    "Adadelta": Algorithm("Adadelta", 7),
    "Adagrad": Algorithm("Adagrad", 5),
    "RMSprop": Algorithm("RMSprop", 5),
    "Rprop": Algorithm("Rprop", 7),
    "Lion": Algorithm("Lion", 5, {}, ("optimi:Lion", "pytorch_optimizer:Lion", "timm.optim:Lion")),
    "ScheduleFreeAdamW": Algorithm("ScheduleFreeAdamW", 7, {}, ("schedulefree:AdamWScheduleFree",)),
    "AdEMAMix": Algorithm("AdEMAMix", 9, {}, ("pytorch_optimizer:AdEMAMix",)),
    # It reads six tensors and writes three, and after its sums reads three and writes one.
    "Prodigy": Algorithm("Prodigy", 13, dict(lr=1.0, d0=1e-3), ("prodigyopt:Prodigy",)),
    "Adafactor": Algorithm("Adafactor", None),
    "Sinkhorn": Algorithm("Sinkhorn", 12, workloads=EMBEDDINGS),
    "Muon": Algorithm(
        "Muon",
        None,
        {},
        ("pytorch_optimizer:Muon", "timm.optim:Muon", "dion:Muon"),
        HIDDEN_MATRICES,
    ),
    "NorMuon": Algorithm("NorMuon", None, {}, ("dion:NorMuon",), HIDDEN_MATRICES),
    "SOAP": Algorithm(
        "SOAP", None, {}, ("pytorch_optimizer:SOAP",), {"gpt2": HIDDEN_MATRICES["gpt2"]}
    ),
}
