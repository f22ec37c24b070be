"""Take 100,000 steps under a scheduler, eager and compiled, and watch memory and compilations.

    python benchmarks/soak.py
    python benchmarks/soak.py --optimizer Hybrid Hadron --mode eager --steps 20000

It exits with an error if memory grows, a graph is compiled again or a step goes uncounted.
"""

import argparse
import gc
import math
import time
from dataclasses import dataclass

import psutil
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional as F

import static_optim
from static_optim_checks import exported_optimizers

READINGS = 20
# Allocators and the code cache move this much. A leak of 32 bytes a step would exceed it.
HOST_ALLOWANCE = 2 * 2**20


@dataclass
class Result:
    host_growth: int  # bytes of resident memory: the peak after the warm-up, less its first value
    gpu_growth: int  # the same for allocated tensors
    graphs: int
    counted: int
    loss: float
    seconds: float

    def faults(self, steps: int, compiled: bool) -> list[str]:
        checks = {
            "host memory grew": self.host_growth > HOST_ALLOWANCE,
            "GPU memory grew": self.gpu_growth > 0,
            f"{self.graphs} graphs": self.graphs != int(compiled),
            f"{self.counted} steps counted": self.counted != steps,
            "the loss is not finite": not math.isfinite(self.loss),
        }
        return [fault for fault, failed in checks.items() if failed]


def memory(device: torch.device) -> tuple[int, int]:
    gc.collect()
    gpu = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    return psutil.Process().memory_info().rss, gpu


def soak(name: str, compiled: bool, steps: int, device: torch.device) -> Result:
    torch.manual_seed(0)
    # Muon and Sinkhorn take matrices only.
    layers = [
        nn.Embedding(32, 16),
        nn.Linear(16, 16, bias=name not in ("Muon", "NorMuon", "Sinkhorn")),
    ]
    model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(16, 32, bias=False)).to(device)
    takes_model = hasattr(getattr(static_optim, name), "attach")
    optimizer = exported_optimizers()[name](model if takes_model else model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        optimizer.defaults["lr"],
        total_steps=steps + 1,
        cycle_momentum=bool({"betas", "momentum"} & optimizer.defaults.keys()),
    )
    step = torch.compile(optimizer.step, fullgraph=True) if compiled else optimizer.step

    readings = []
    graphs_before, started = counters["stats"]["unique_graphs"], time.perf_counter()
    for taken in range(1, steps + 1):
        # Fresh, noisy data keeps the gradients from dying away.
        inputs = torch.randint(32, (16,), device=device)
        loss = F.cross_entropy(model(inputs), (inputs + torch.randint_like(inputs, 2)) % 32)
        loss.backward()
        step()
        scheduler.step()
        optimizer.zero_grad()
        if taken % (steps // READINGS) == 0:
            readings.append(memory(device))

    host, gpu = (max(series) - series[0] for series in zip(*readings, strict=True))
    graphs = counters["stats"]["unique_graphs"] - graphs_before
    counted = int(optimizer.global_step)
    return Result(host, gpu, graphs, counted, loss.item(), time.perf_counter() - started)


def main() -> None:
    modes = ["eager", "compiled"]
    parser = argparse.ArgumentParser(description="Watch memory and compilations over a long run.")
    parser.add_argument("--optimizer", nargs="+", choices=exported_optimizers(), default=["AdamW"])
    parser.add_argument("--mode", nargs="+", choices=modes, default=modes)
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    if args.steps < READINGS:
        parser.error(f"--steps must be at least {READINGS}")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    print(f"{args.steps:,} steps under OneCycleLR on {hardware}, torch {torch.__version__}")
    print(f"Memory is the growth after the first {args.steps // READINGS:,} steps.")
    print("optimizer  mode      host KiB  GPU KiB  graphs   loss  seconds")
    failed = False
    for name in args.optimizer:
        for mode in args.mode:
            result = soak(name, mode == "compiled", args.steps, device)
            faults = result.faults(args.steps, mode == "compiled")
            failed |= bool(faults)
            print(
                f"{name:9}  {mode:8}  {result.host_growth / 1024:8.0f}  "
                f"{result.gpu_growth / 1024:7.0f}  {result.graphs:6}  {result.loss:5.2f}  "
                f"{result.seconds:7.0f}  {', '.join(faults) or 'ok'}",
                flush=True,
            )
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
