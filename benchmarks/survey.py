"""Check other libraries' optimizers, and confirm each verdict: python -m benchmarks.survey BACKEND

It needs timm, pytorch-optimizer, transformers, schedulefree and prodigyopt. The exit status is 1
if a plain loop disagrees with any verdict.
"""

import argparse
import importlib
import logging
import warnings
from functools import partial
from typing import Any

import torch

from benchmarks import plain_loop
from static_optim_checks import Kind, Report, Workload, check
from static_optim_checks.workload import small_network

OPTIMIZERS = {
    "timm.optim": ["AdaBelief", "Adan", "Adopt", "Lamb", "Lars", "Lion", "MADGRAD", "Mars"],
    "pytorch_optimizer": [
        "AdaFactor",
        "AdEMAMix",
        "AdamP",
        "Lion",
        "Ranger",
        "Ranger21",
        "SM3",
        "SOAP",
    ],
    "transformers.optimization": ["Adafactor"],
    "schedulefree": ["AdamWScheduleFree", "SGDScheduleFree"],
    "prodigyopt": ["Prodigy"],
    "static_optim": ["AdamW"],
}
ARGUMENTS: dict[str, dict[str, Any]] = {
    "Ranger21": {"num_iterations": 12},
    "Adafactor": {"lr": 1e-2, "relative_step": False},
    "SGDScheduleFree": {"lr": 0.1},
}
# What a plain loop sees of each kind of finding. The kinds that are not here cut the graph.
SYMPTOMS = {
    Kind.LAZY_STATE: "lazy",
    Kind.HIDDEN_STATE: "resume",
    Kind.RESUME: "resume",
    Kind.IGNORED_SCHEDULE: "schedule",
    Kind.RECOMPILE: "recompile",
    Kind.MISMATCH: "mismatch",
    Kind.ERROR: "error",
}


def language_model(family: str, **options: Any) -> Workload:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = dict(vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1)
    heads = dict(num_attention_heads=2, num_key_value_heads=2)
    config = AutoConfig.for_model(family, use_cache=False, **sizes, **heads)
    model, tokens = AutoModelForCausalLM.from_config(config, **options), torch.randint(64, (2, 8))
    return Workload(model, [tokens], lambda model, batch: model(batch[0], labels=batch[0]).loss)


def agree(report: Report, seen: set[str]) -> bool:
    """The loop sees each finding, and nothing that the report leaves out."""
    found = {SYMPTOMS.get(finding.kind, "cut") for finding in report.findings}
    # The report gives a recompile as part of its cause, and does not seek one in a cut graph.
    explained = {"recompile"} if found & {"lazy", "resume", "cut"} else set()
    return found <= seen <= found | explained


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["compile", "inductor", "xla"])
    parser.add_argument("--only", default="", help="a part of the names to check")
    parser.add_argument("--verbose", action="store_true", help="print each report too")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)

    cases: dict[str, tuple[Any, Workload]] = {}
    for module, names in OPTIMIZERS.items():
        for name in names:
            optimizer_class = getattr(importlib.import_module(module), name)
            factory = partial(optimizer_class, **ARGUMENTS.get(name, {}))
            cases[f"{module.partition('.')[0]} {name}"] = factory, small_network()
    ours = cases["static_optim AdamW"][0]
    cases["static_optim AdamW on Llama"] = ours, language_model("llama")
    cases["static_optim AdamW on Mixtral"] = (
        ours,
        language_model("mixtral", experts_implementation="eager"),
    )
    if args.backend == "xla":  # torch_xla 2.9 aborts the process at its first change of basis.
        del cases["pytorch_optimizer SOAP"]

    disagreements = 0
    for name, (factory, workload) in cases.items():
        if args.only in name:
            report = check(factory, backends=args.backend, workload=workload)
            seen = plain_loop.faults(factory, workload, args.backend)
            kinds = ", ".join(dict.fromkeys(f.kind.value for f in report.findings)) or "pass"
            verdict = "confirmed" if agree(report, seen) else f"BUT THE LOOP SEES {sorted(seen)}"
            disagreements += not agree(report, seen)
            print(
                *[report] * args.verbose, f"| {name} | {kinds} | {verdict} |", sep="\n", flush=True
            )
    return int(disagreements > 0)


if __name__ == "__main__":
    raise SystemExit(main())
