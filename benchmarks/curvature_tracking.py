"""Compare the natural gradient that a solver gives with that of a fresh eigendecomposition.

python -m benchmarks.curvature_tracking cnn gpt
python -m benchmarks.curvature_tracking resnet --every 50    # on a GPU
"""

import argparse
import statistics

import torch
from torch import Tensor, nn

from benchmarks.curvature_tasks import TASKS, Task
from examples.train_digits import train
from static_optim import KFAC, Hadron
from static_optim.algorithms.kronecker import precondition


def cosines(task: Task, algorithm: type, every: int, **settings: float | str) -> list[float]:
    """For steps 1, every + 1, ..., over all layers together."""
    torch.manual_seed(0)
    model = task.build_model()
    optimizer = algorithm(model, **settings)
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    damping, period = optimizer.defaults["damping"], optimizer.defaults["TCov"]
    results, exact_states = [], []
    for step in train(model, [optimizer], task.draw, task.steps):
        if (step - 1) % every:
            continue
        states = [optimizer.state[layer.weight] for layer in layers]
        if every > 1 or (step - 1) % period == 0:  # otherwise the factors have not changed
            exact_states = [freshly_solved(state) for state in states]
        ours, exact = [], []
        for layer, state, exact_state in zip(layers, states, exact_states, strict=True):
            gradient = gradient_matrix(layer)
            ours.append(precondition(gradient, state, damping).flatten())
            exact.append(precondition(gradient.double(), exact_state, damping).flatten())
        ours_whole, exact_whole = torch.cat(ours).double(), torch.cat(exact)
        results.append(float(ours_whole @ exact_whole / (ours_whole.norm() * exact_whole.norm())))
    return results


def freshly_solved(state: dict[str, Tensor]) -> dict[str, Tensor]:
    solved = dict(state)
    for side in ("input", "output"):
        values, vectors = torch.linalg.eigh(state[f"{side}_factor"].double())
        solved[f"{side}_eigenvalues"] = values.clamp(min=0).unsqueeze(1)
        solved[f"{side}_eigenvectors"] = vectors
    return solved


def gradient_matrix(layer: nn.Module) -> Tensor:
    grads = [param.grad.reshape(len(param), -1) for param in layer.parameters()]
    return torch.cat(grads, dim=1).unsqueeze(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--optimizers", nargs="+", choices=["KFAC", "Hadron"])
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--solver", choices=["tracking", "eigh"], default="tracking")
    parser.add_argument("--sweeps", type=int, default=3)
    parser.add_argument("--every", type=int, default=1, help="measure on every n-th step")
    arguments = parser.parse_args()
    settings = {name: getattr(arguments, name) for name in ("lr", "solver", "sweeps")}
    for task in arguments.tasks:
        for name in arguments.optimizers or ["KFAC", "Hadron"]:
            algorithm = {"KFAC": KFAC, "Hadron": Hadron}[name]
            values = cosines(TASKS[task](), algorithm, arguments.every, **settings)
            mean, worst = statistics.mean(values), min(values)
            print(
                f"{task} {name} {settings}: mean cosine {mean:.4f}, worst {worst:.4f}", flush=True
            )


if __name__ == "__main__":
    main()
