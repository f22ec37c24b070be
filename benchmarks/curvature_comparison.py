"""Tune each optimizer's learning rate on one seed, then report validation loss on three others.

python -m benchmarks.curvature_comparison cnn
python -m benchmarks.curvature_comparison gpt
"""

import argparse
import math
import statistics
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import torch

from benchmarks.curvature_tasks import TASKS
from examples.train_digits import build_optimizers, loss_on, train

LADDER = [float(f"{digit}e{power}") for power in range(-5, 2) for digit in (1, 3)]
# Where each search begins. It widens until the best rate has a worse one on either side.
FIRST_GUESSES = {
    "cnn": {"Hadron": 0.003, "KFAC": 0.01, "Muon": 0.01, "AdamW": 0.01, "SGD": 0.1},
    "gpt": {"Hadron": 0.1, "KFAC": 0.3, "Muon": 0.01, "AdamW": 0.01, "SGD": 0.3},
}
TUNING_SEED, SEEDS = 0, (1, 2, 3)
# The last solves as often as tracking does.
SOLVERS = [dict(solver="tracking"), dict(solver="eigh"), dict(solver="eigh", TInv=10)]


def final_loss(task_name: str, name: str, lr: float, seed: int, **settings: object) -> float:
    torch.set_num_threads(1)
    task = TASKS[task_name]()
    torch.manual_seed(seed)
    model = task.build_model()
    for _ in train(model, build_optimizers(name, model, lr, **settings), task.draw, task.steps):
        pass
    with torch.no_grad():
        loss = loss_on(model, task.validation).item()
    return loss if math.isfinite(loss) else math.inf


def tune(pool: Executor, task: str, name: str) -> float:
    best = LADDER.index(FIRST_GUESSES[task][name])
    losses: dict[int, float] = {}
    while untried := [i for i in range(len(LADDER)) if abs(i - best) <= 1 and i not in losses]:
        runs = {i: pool.submit(final_loss, task, name, LADDER[i], TUNING_SEED) for i in untried}
        losses |= {i: run.result() for i, run in runs.items()}
        best = min(losses, key=losses.__getitem__)
    table = ", ".join(f"{LADDER[i]:g}: {losses[i]:.4f}" for i in sorted(losses))
    print(f"  tuning {name}: {table}", flush=True)
    return LADDER[best]


def study(pool: Executor, task: str, name: str) -> None:
    lr = tune(pool, task, name)
    solvers = SOLVERS if name in ("KFAC", "Hadron") else [{}]
    runs = [[pool.submit(final_loss, task, name, lr, seed, **s) for seed in SEEDS] for s in solvers]
    for settings, futures in zip(solvers, runs, strict=True):
        losses = [future.result() for future in futures]
        label = " ".join([name, *map(str, settings.values()), f"lr={lr:g}"])
        spread = f"{min(losses):.4f} to {max(losses):.4f}"
        print(f"{label:26} mean {statistics.mean(losses):.4f}, {spread}", flush=True)


def main() -> None:
    names = list(FIRST_GUESSES["cnn"])
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=FIRST_GUESSES)
    parser.add_argument("--optimizers", nargs="+", choices=names, default=names)
    parser.add_argument("--processes", type=int, help="by default, one for each core")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.processes) as pool, ThreadPoolExecutor(5) as waiters:
        pool.submit(int).result()  # starts the workers while there is still only one thread
        list(waiters.map(partial(study, pool, arguments.task), arguments.optimizers))


if __name__ == "__main__":
    main()
