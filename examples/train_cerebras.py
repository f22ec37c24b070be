"""Train a small GPT in a Cerebras training loop.

python examples/train_cerebras.py                      # on Cerebras's CPU backend
python examples/train_cerebras.py --lower step.mlir    # lower the step to CIRH, with no cluster
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import cerebras.pytorch as cstorch
import torch
from gpt import GPT, load_text, next_byte_loss, sample_batch
from torch import Tensor

from static_optim_backends.cerebras import StaticHadron, StaticHybrid, StaticLamb, StaticSophiaG
from static_optim_checks.cerebras import without_cluster

BATCH_SIZE, CONTEXT = 16, 32
OPTIMIZERS = {
    "Lamb": lambda model: StaticLamb(model.parameters(), lr=1e-1),
    "SophiaG": lambda model: StaticSophiaG(
        model.parameters(), lr=3e-3, bs=BATCH_SIZE * CONTEXT, hessian_interval=10
    ),
    "Hybrid": lambda model: StaticHybrid(model, lr=1e-2),
    "Hadron": lambda model: StaticHadron(model, lr=2e-2, kl_clip=None),
}


def batches() -> Iterator[tuple[Tensor, Tensor]]:
    text, _ = load_text()
    while True:
        inputs, targets = sample_batch(text, BATCH_SIZE, CONTEXT)
        yield inputs.int(), targets.int()


@cstorch.step_closure
def report(step: int, loss: Tensor) -> None:
    if step == 1 or step % 20 == 0:
        print(f"step {step:4}  loss {loss:.3f}")


def train(backend: object, name: str, steps: int) -> None:
    torch.manual_seed(0)
    model = GPT(CONTEXT, width=48, depth=1)
    compiled = cstorch.compile(model, backend)  # first, since it replaces the parameters
    optimizer = OPTIMIZERS[name](model)
    peak = optimizer.defaults["lr"]
    scheduler = cstorch.optim.lr_scheduler.CosineDecayLR(optimizer, peak, peak / 10, steps)

    @cstorch.trace
    def training_step(inputs: Tensor, targets: Tensor) -> Tensor:
        loss = next_byte_loss(compiled(inputs), targets.long())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        return loss

    executor = cstorch.utils.data.DataExecutor(cstorch.utils.data.DataLoader(batches), steps)
    for step, batch in enumerate(executor, 1):
        report(step, training_step(*batch))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT in a Cerebras training loop.")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="Lamb")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lower", type=Path, metavar="FILE", help="save the CIRH; do not train")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    if args.lower is None:
        train(cstorch.backend("CPU", artifact_dir="cerebras_logs"), args.optimizer, args.steps)
        return
    with without_cluster() as graphs:
        backend = cstorch.backend("CSX", compile_only=True)
        cstorch.amp.set_half_dtype("bfloat16")
        train(backend, args.optimizer, args.steps)
    args.lower.write_text(graphs[0])
    print(f"Lowered {graphs[0].count('= cirh.'):,} operations to {args.lower}")


if __name__ == "__main__":
    main()
