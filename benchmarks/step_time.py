"""Time our step and the peers' on a GPU: python -m benchmarks.step_time [--algorithms AdamW ...]

Every step is followed by a scheduler's, inside the timed region. Each is timed twice: with the
gradients kept in place, and with gradients freed and allocated again before every step.
"""

import argparse
import gc
import json
import math
import warnings
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import ALGORITHMS, PRECISIONS, Algorithm, Factory
from benchmarks.report import describe, plot, summary
from benchmarks.timing import copy_bandwidth, median_ms
from benchmarks.workloads import MODELS, Shapes, parameters_with_gradients
from static_optim_backends.cuda import snapshot


def build(factory: Factory, params: list) -> torch.optim.Optimizer:
    optimizer = factory(params)
    if hasattr(optimizer, "schedule_hessian_update"):
        optimizer.update_hessian()
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def time_steps(factory: Factory, params: list) -> dict[str, float]:
    optimizer = build(factory, params)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.999)
    update = getattr(optimizer, "compiled_step", optimizer.step)
    originals = [param.grad for param in params]
    order = list(zip(params, originals, strict=True))

    def step() -> None:
        update()
        scheduler.step()

    def reallocate() -> None:
        optimizer.zero_grad()
        order.reverse()  # or the allocator would hand back the same addresses
        for param, original in order:
            param.grad = original.clone()

    times = {"kept": median_ms(step)}
    if any(param.grad is None for param in params):
        raise RuntimeError("it drops the gradients, so its later steps did nothing")
    times["reallocated"] = median_ms(step, reallocate)
    for param, original in order:
        param.grad = original
    return times


def check(algorithm: Algorithm, precision: str, shapes: Shapes) -> dict[str, float]:
    """How far two fused steps are from two plain ones, and the scratch memory that they take."""
    dtype = PRECISIONS[precision][0]
    # At the usual rate Muon's step is a fraction of a bfloat16 weight's last bit.
    lr = (
        1.0
        if "Muon" in algorithm.name and dtype != torch.float32
        else algorithm.settings.get("lr", 1e-3)
    )
    runs, bases = {}, {}
    for backend in ("plain", "auto"):
        params = parameters_with_gradients(shapes, dtype)
        optimizer = build(algorithm.ours(precision, backend=backend, lr=lr), params)
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        optimizer.step()
        # Near-equal eigenvalues leave a basis to rounding, so both paths go on with the same one.
        for index, state in enumerate(optimizer.state.values()):
            for key in (key for key in state if key.endswith("_basis")):
                if backend == "plain":
                    bases[index, key] = state[key].clone()
                state[key].copy_(bases[index, key])
        optimizer.step()
        scratch = torch.cuda.max_memory_allocated() - held
        runs[backend] = [param.detach() for param in params]
        del optimizer
    runs["start"] = [param.detach() for param in parameters_with_gradients(shapes, dtype)]
    plain, fused, start = (torch.cat([p.flatten() for p in run]) for run in runs.values())
    error = float(
        (fused - plain).norm(dtype=torch.float32) / (plain - start).norm(dtype=torch.float32)
    )
    # The rules for matrices work in 16 bits, and so does any rule on bfloat16 weights.
    limit = 0.03 if dtype != torch.float32 or algorithm.workloads is not MODELS else 1e-4
    return {"error": error, "agrees": error <= limit, "scratch": scratch / start.nbytes}


def measure(key: str, workload: str, precision: str, args: argparse.Namespace) -> dict[str, Any]:
    algorithm = ALGORITHMS[key]
    shapes, dtype = algorithm.workloads[workload], PRECISIONS[precision][0]
    cell: dict[str, Any] = dict(algorithm=key, workload=workload, precision=precision)
    cell |= check(algorithm, precision, shapes)
    if algorithm.passes and precision == "float32":
        cell["bytes"] = algorithm.passes * dtype.itemsize * sum(map(math.prod, shapes))
    if (key, precision) == ("AdamW", "int8"):
        cell["bytes"] = 12.25 * sum(map(math.prod, shapes))
    params = parameters_with_gradients(shapes, dtype)
    cell |= dict(ours=time_steps(algorithm.ours(precision), params), peers={}, failed={})
    for name, factory in algorithm.peers(precision).items():
        costly = name.endswith("compiled") and f"{key}/{workload}/{precision}" not in args.compiled
        if costly or not name.startswith(tuple(args.peers)):
            continue
        try:
            cell["peers"][name] = time_steps(factory, params)
        except Exception as error:  # a peer that cannot run a case is reported, not fatal
            cell["failed"][name] = str(error).partition("\n")[0]
            params = parameters_with_gradients(shapes, dtype)
        gc.collect(1)
    return cell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS))
    parser.add_argument("--workloads", nargs="+", help="by default, all of each algorithm's")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS)[:2])
    parser.add_argument("--peers", nargs="*", default=[""], help="name prefixes; by default, all")
    parser.add_argument(
        "--compiled",
        nargs="*",
        default=["AdamW/gpt2/float32", "Muon/gpt2/float32", "NorMuon/gpt2/float32"],
        help="the cases in which the peers that take minutes to compile run too",
    )
    parser.add_argument("--out", type=Path, default=Path("runs/step_time.json"))
    args = parser.parse_args()
    warnings.simplefilter("ignore")

    snapshot.library().result()  # built in the background, once on each machine
    bandwidth = copy_bandwidth()
    results: dict[str, Any] = dict(
        device=torch.cuda.get_device_name(), torch=torch.__version__, bandwidth=bandwidth, cells=[]
    )
    print(f"{results['device']}, torch {torch.__version__}, copy at {bandwidth / 1e12:.2f} TB/s")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for key in args.algorithms:
        for precision in args.precisions:
            for workload in ALGORITHMS[key].workloads:
                if args.workloads is None or workload in args.workloads:
                    results["cells"].append(cell := measure(key, workload, precision, args))
                    print(describe(cell, bandwidth), flush=True)
                    args.out.write_text(json.dumps(results))
    print(summary(results))
    plot(results, args.out.with_suffix(".png"))
    if wrong := [describe(cell, bandwidth) for cell in results["cells"] if not cell["agrees"]]:
        raise SystemExit("\n".join(["These differ from the plain path:", *wrong]))


if __name__ == "__main__":
    main()
