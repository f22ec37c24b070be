"""AdamW under torch.compile, beside torch's: python -m benchmarks.compile_time [CASE ...]

A case is `torch`, `ours` or `packed`, a slash, and a workload or a number of `lora`'s tensors. Each
compiles in a process of its own, with empty caches. The steps are then timed one case at a time.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings

import torch

import static_optim
from benchmarks.contenders import compiled
from benchmarks.timing import median_ms, seconds
from benchmarks.workloads import MODELS, parameters_with_gradients

CASES = [
    *("torch/gpt2", "ours/gpt2", "packed/gpt2", "ours/1000", "packed/1000"),
    *(f"{kind}/{count}" for count in (20, 200) for kind in ("torch", "ours", "packed")),
]


def serve(case: str) -> None:
    """Prints the time to compile, and then a step's for each line that it is sent."""
    warnings.simplefilter("ignore")
    kind, workload = case.split("/")
    shapes = MODELS.get(workload) or MODELS["lora"][: int(workload)]
    params = parameters_with_gradients(
        shapes, device="cuda" if torch.cuda.is_available() else "cpu"
    )
    if kind == "torch":
        step = compiled(torch.optim.AdamW, params, lr=1e-3).compiled_step
    else:
        step = torch.compile(
            static_optim.AdamW(params, packed=kind == "packed").step, fullgraph=True
        )
    print(seconds(step), flush=True)
    for _ in sys.stdin:
        print(median_ms(step), flush=True)


def start(case: str, cache: str) -> subprocess.Popen:
    return subprocess.Popen(
        [sys.executable, "-c", f"import benchmarks.compile_time as c; c.serve({case!r})"],
        env=os.environ | dict.fromkeys(("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), cache),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def step_ms(worker: subprocess.Popen) -> float:
    print(file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--together", type=int, default=6, help="how many compile at once")
    args = parser.parse_args()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    for first in range(0, len(args.cases), args.together):
        with tempfile.TemporaryDirectory() as folder:
            cases = args.cases[first : first + args.together]
            workers = [start(case, f"{folder}/{index}") for index, case in enumerate(cases)]
            colds = [float(worker.stdout.readline()) for worker in workers]
            rounds = [[step_ms(worker) for worker in workers] for _ in range(5)]
            for case, cold, *times in zip(cases, colds, *rounds, strict=True):
                print(
                    f"{case}: {cold:.1f} s to compile, {sorted(times)[2]:.2f} ms a step", flush=True
                )
            for worker in workers:
                worker.communicate()


if __name__ == "__main__":
    main()
