"""Validation loss of a GPT of 27M weights, by storage: python -m benchmarks.language_model

The weights are bfloat16, and the text is the Python source that is installed. It needs a GPU and
`tokenizers`.
"""

import argparse

import torch
from torch import Tensor, nn

import static_optim
from benchmarks import corpus
from benchmarks.corpus import CONTEXT, VOCABULARY
from examples.gpt import GPT, next_byte_loss
from static_optim.schedules import Constant, Linear, Sequential

BATCH = 32
VALIDATION_BATCHES = 16
RATES = {"AdamW": 1.5e-3, "Hybrid": 4e-3}


@torch.compile
def loss_on(model: nn.Module, windows: Tensor) -> Tensor:
    return next_byte_loss(model(windows[:, :-1]).float(), windows[:, 1:])


def validation_loss(name: str, storage: torch.dtype, seed: int, windows: Tensor) -> float:
    held, rest = windows.tensor_split([VALIDATION_BATCHES * BATCH])
    torch.manual_seed(seed)
    batches = rest[torch.randperm(len(rest))].split(BATCH)
    model = GPT(CONTEXT, 512, depth=6, heads=8, vocabulary=VOCABULARY).to("cuda", torch.bfloat16)
    peak, half = RATES[name], len(batches) // 2
    rate = Sequential([Linear(0, peak, 50), Constant(peak), Linear(peak, 0, half)], [50, half])
    subject = model if name == "Hybrid" else model.parameters()
    optimizer = getattr(static_optim, name)(subject, rate, max_grad_norm=1.0, state_dtype=storage)
    for batch in batches:
        loss_on(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return sum(loss_on(model, batch).item() for batch in held.split(BATCH)) / VALIDATION_BATCHES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=RATES, default=list(RATES))
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    windows = corpus.windows((VALIDATION_BATCHES + args.steps) * BATCH).long().cuda()
    for name in args.optimizers:
        for storage in (torch.float32, torch.int8):
            losses = [validation_loss(name, storage, seed, windows) for seed in range(args.seeds)]
            print(f"{name}, {storage}: {', '.join(f'{loss:.4f}' for loss in losses)}", flush=True)


if __name__ == "__main__":
    main()
