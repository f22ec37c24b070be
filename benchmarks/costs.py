"""Costs other than a warm GPU step: python -m benchmarks.costs COMMAND

`first-step` measures one case in a process, with empty caches.
"""

import argparse
import os
import statistics
import tempfile
import warnings
from functools import partial
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

import static_optim
from benchmarks.contenders import ALGORITHMS
from benchmarks.step_time import time_steps
from benchmarks.timing import copy_bandwidth, median_ms, seconds
from benchmarks.workloads import MODELS, Shapes, parameters_with_gradients
from static_optim_backends.cuda import snapshot
from tests.rules.examples import RowNormalisedMuon


def first_step(args: argparse.Namespace) -> None:
    algorithm = ALGORITHMS[args.algorithm]
    params = parameters_with_gradients(algorithm.workloads[args.workload])
    optimizer = algorithm.ours("float32")(params)
    print(f"{args.algorithm}, {len(params)} tensors: first step {seconds(optimizer.step):.1f} s")


def scaling(args: argparse.Namespace) -> None:
    for count, rows in ((100, 256), (1000, 256), (100, 2560)):
        params = parameters_with_gradients([(rows, 1024)] * count)
        optimizer = ALGORITHMS[args.algorithm].ours("float32")(params)
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        time = median_ms(optimizer.step)
        scratch = torch.cuda.max_memory_allocated() - held
        print(
            f"{args.algorithm}, {count} of {rows} x 1024: {time:.2f} ms, {scratch / 2**10:.0f} KiB"
        )
        del params, optimizer


def variants(_: argparse.Namespace) -> None:
    """On GPT-2's matrices, with the fused QKV weights as (out, in)."""
    hidden = ALGORITHMS["Muon"].workloads["gpt2"]
    params = parameters_with_gradients([(2304, 768) if s == (768, 2304) else s for s in hidden])

    def with_all_options(params: list) -> static_optim.Muon:
        fused, others = ([p for p in params if (len(p) == 2304) == own] for own in (True, False))
        return static_optim.Muon(
            [dict(params=fused, row_blocks=(1536, 384, 384)), dict(params=others)],
            ns_coefficients="polar_express",
            adjust_lr_fn="spectral_unclamped",
            cautious=True,
            cautious_decay=True,
        )

    factories = {
        "Muon": static_optim.Muon,
        "Muon with all its options": with_all_options,
        "NorMuon": static_optim.NorMuon,
        "A user's row-normalised Muon": RowNormalisedMuon,
    }
    rounds = [[max(time_steps(f, params).values()) for f in factories.values()] for _ in range(3)]
    times = [statistics.median(own) for own in zip(*rounds, strict=True)]
    for name, time in zip(factories, times, strict=True):
        print(f"{name}: {time:.2f} ms ({time / times[0]:.2f})")


def packed(_: argparse.Namespace) -> None:
    snapshot.library().result()
    bandwidth = copy_bandwidth()
    for workload in ("gpt2", "resnet50", "lora"):
        params = parameters_with_gradients(MODELS[workload])
        floor = 1e3 * ALGORITHMS["AdamW"].passes * sum(p.nbytes for p in params) / bandwidth
        time = statistics.median(
            time_steps(partial(static_optim.AdamW, packed=True), params)["kept"] for _ in range(3)
        )
        print(f"packed AdamW, {workload}: {time:.3f} ms, {time / floor:.2f} times its floor")


def watching(_: argparse.Namespace) -> None:
    """With `ema`, a step moves the 7 floats of AdamW's for each weight, and 2 of the average."""
    snapshot.library().result()
    bandwidth, params = copy_bandwidth(), parameters_with_gradients(MODELS["llama1b"])
    options = [{}, dict(statistics=True), dict(ema=0.999)]
    factories = [partial(static_optim.AdamW, **each) for each in options]
    rounds = [[time_steps(each, params)["kept"] for each in factories] for _ in range(3)]
    plain, recording, averaging = map(statistics.median, zip(*rounds, strict=True))
    floor = 1e3 * 9 * sum(p.nbytes for p in params) / bandwidth
    print(f"statistics: {recording:.2f} ms, {recording / plain:.3f} times AdamW's {plain:.2f} ms")
    print(f"ema: {averaging:.2f} ms, {averaging / floor:.3f} times its floor of {floor:.2f} ms")


def torchrun(_: argparse.Namespace) -> None:
    """Under `LOCAL_RANK`, as with `follow`, the optimizer watches the modules of its parameters."""
    snapshot.library().result()
    params = parameters_with_gradients(MODELS["lora"])
    model = torch.nn.ModuleList(torch.nn.ParameterList([param]) for param in params)

    def under_torchrun(params: list) -> static_optim.AdamW:
        with mock.patch.dict(os.environ, LOCAL_RANK="0"):
            return static_optim.AdamW(params)

    def following(params: list) -> static_optim.AdamW:
        (optimizer := static_optim.AdamW(params)).follow(model)
        return optimizer

    factories = {"alone": static_optim.AdamW, "LOCAL_RANK": under_torchrun, "follow": following}
    rounds = [[time_steps(each, params)["kept"] for each in factories.values()] for _ in range(5)]
    for name, *times in zip(factories, *rounds, strict=True):
        print(f"AdamW on lora, {name}: {statistics.median(times):.3f} ms")


def cpu(_: argparse.Namespace) -> None:
    workloads: dict[str, Shapes] = {
        "1 tensor of 25M": [(5000, 5000)],
        "24 of 1024 x 1024": [(1024, 1024)] * 24,
        "resnet50": MODELS["resnet50"],
        **{
            f"{count} tiny": [(4, 4), (8,), (3, 5), (1,)] * (count // 4)
            for count in (20, 200, 1000, 10000)
        },
    }
    for label, shapes in workloads.items():
        optimizers = {
            library.__name__: library.AdamW(parameters_with_gradients(shapes, device="cpu"))
            for library in (torch.optim, static_optim)
        }
        # In turn, so that both meet the same load on the machine.
        rounds = [[seconds(each.step) for each in optimizers.values()] for _ in range(41)]
        for (name, optimizer), *times in zip(optimizers.items(), *rounds, strict=True):
            with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
                optimizer.step()
            largest = max(event.self_cpu_memory_usage for event in trace.events()) / 2**20
            time = 1e3 * statistics.median(times)
            print(f"{name}, {label}: {time:.1f} ms, temporary {largest:.1f} MiB")


def main() -> None:
    commands = {"first-step": first_step, "scaling": scaling, "packed": packed, "cpu": cpu}
    commands |= {"variants": variants, "torchrun": torchrun, "watching": watching}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--algorithm", choices=ALGORITHMS, default="AdamW")
    parser.add_argument("--workload", default="gpt2")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as empty:
        if args.command == "first-step":
            os.environ["TRITON_CACHE_DIR"] = empty
        commands[args.command](args)


if __name__ == "__main__":
    main()
