"""Train a small GPT on an XLA device. The same file runs on a TPU and on XLA's CPU device:

PJRT_DEVICE=CPU python examples/train_xla.py --optimizer Lamb
PJRT_DEVICE=TPU python examples/train_xla.py --optimizer Lamb
"""

import argparse
from pathlib import Path

import torch
import torch_xla
from gpt import GPT, load_text, next_byte_loss, sample_batch
from torch.optim.lr_scheduler import LambdaLR
from torch_xla.core import xla_model
from torch_xla.debug import metrics

import static_optim

BATCH_SIZE, CONTEXT = 16, 64
OPTIMIZERS = {
    "AdamW": lambda model: static_optim.AdamW(model.parameters(), lr=5e-3, max_grad_norm=1.0),
    "Lamb": lambda model: static_optim.Lamb(model.parameters(), lr=2e-2, max_grad_norm=1.0),
    "Hybrid": lambda model: static_optim.Hybrid(model, lr=1e-2, max_grad_norm=1.0),
    "Hadron": lambda model: static_optim.Hadron(model, lr=2e-2, kl_clip=None),
}


def report(step: int, loss: torch.Tensor) -> None:
    if step == 1 or step % 20 == 0:
        print(f"step {step:4}  loss {loss.cpu():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT on an XLA device.")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="AdamW")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    torch.manual_seed(0)
    device = torch_xla.device()
    text, _ = load_text(args.text)
    model = GPT(CONTEXT).to(device)
    optimizer = OPTIMIZERS[args.optimizer](model)
    warmup = max(1, args.steps // 10)
    scheduler = LambdaLR(optimizer, lambda step: min(step / warmup, 1 - step / args.steps))

    for step in range(1, args.steps + 1):
        inputs, targets = (part.to(device) for part in sample_batch(text, BATCH_SIZE, CONTEXT))
        optimizer.zero_grad()
        loss = next_byte_loss(model(inputs), targets)
        loss.backward()
        xla_model.optimizer_step(optimizer)
        scheduler.step()
        # Reading the loss here would cut the graph in two. A closure reads it after the step.
        xla_model.add_step_closure(report, (step, loss))
        torch_xla.sync()

    print(f"graphs compiled: {metrics.metric_data('CompileTime')[0]}")
    print(f"CPU fallbacks: {len(metrics.executed_fallback_ops())}")


if __name__ == "__main__":
    main()
