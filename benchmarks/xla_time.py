"""Costs on XLA's CPU device: python benchmarks/xla_time.py {host,curvature}

`host` times the tracing of a step, which a TPU would wait for. `curvature` times whole iterations.
"""

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Callable

os.environ["PJRT_DEVICE"] = "CPU"

import torch
import torch_xla
from torch import nn
from torch_xla.amp import syncfree

import static_optim
from static_optim_checks import exported_optimizers

TAKE_A_MODEL = ("Hadron", "Hybrid", "KFAC")


def tracer(name: str, count: int) -> Callable[[], float]:
    """A function that takes a step over `count` matrices, and returns the host's seconds in it."""
    model = nn.ModuleList(nn.Linear(16, 16, bias=False) for _ in range(count)).to("xla")
    if name == "syncfree":  # without `found_inf`, it runs torch's own step
        optimizer, given = (
            syncfree.AdamW(model.parameters()),
            {"found_inf": torch.zeros(()).to("xla")},
        )
    else:
        subject = model if name in TAKE_A_MODEL else model.parameters()
        optimizer, given = exported_optimizers()[name](subject), {}
    for param in model.parameters():
        param.grad = torch.randn(16, 16).to("xla")

    def step() -> float:
        start = time.thread_time()
        optimizer.step(**given)
        spent = time.thread_time() - start
        torch_xla.sync(wait=True)
        return spent

    return step


def host(args: argparse.Namespace) -> None:
    for count in args.tensors:
        reference = tracer("syncfree", count)
        for name in args.algorithms:
            step = tracer(name, count)
            # In turn, so that both meet the same load on the machine. The first step of a turn
            # would pay for freeing the other's graph.
            turns = [
                [[each() for _ in range(3)][1:] for each in (step, reference)]
                for _ in range(args.rounds)
            ]
            rounds = [pair for turn in turns for pair in zip(*turn, strict=True)]
            ours, theirs = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
            print(
                f"{name}, {count} tensors: {ours:.1f} ms, {ours / theirs:.2f} of syncfree AdamW's",
                flush=True,
            )


def curvature(_: argparse.Namespace) -> None:
    for options in ({}, {"specialize": True}):
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(3))).to("xla")
        optimizer, batch = (
            static_optim.KFAC(model, TCov=10, **options),
            torch.randn(64, 256).to("xla"),
        )
        times = []
        for _ in range(30):
            start = time.perf_counter()
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync(wait=True)
            times.append(time.perf_counter() - start)
        print(
            f"KFAC, {options}: {1e3 * statistics.mean(times[10:]):.0f} ms an iteration", flush=True
        )


def main() -> None:
    commands = {"host": host, "curvature": curvature}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--algorithms", nargs="+", default=["AdamW", "Lamb"])
    parser.add_argument("--tensors", nargs="+", type=int, default=[20, 200, 1000])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    commands[args.command](args)


if __name__ == "__main__":
    main()
