"""Whether the best rate of a small GPT stays put as it widens: python -m benchmarks.transfer

It trains on a CPU, on Python's language reference, at rates that are factors of 2 apart.
"""

import argparse

import torch
from torch.optim.lr_scheduler import LambdaLR

import static_optim
from examples.gpt import GPT, load_text, next_byte_loss, sample_batch

BATCH, CONTEXT, HEAD = 16, 64, 16


def gpt(width: int) -> GPT:
    torch.manual_seed(0)
    model = GPT(CONTEXT, width, heads=width // HEAD)
    torch.nn.init.zeros_(model.head.weight)  # muP needs a head that starts small
    return model


def final_loss(args: argparse.Namespace, width: int, rate: float) -> float:
    model, (text, held_out), steps = gpt(width), load_text(), args.steps
    groups = static_optim.mup_groups(model, model if args.no_mup else gpt(args.widths[0]))
    optimizer = static_optim.Hybrid(groups, rate, 0.0, matrices=args.matrices, max_grad_norm=1.0)
    optimizer.attach(model)
    scheduler = LambdaLR(optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps))
    sampler = torch.Generator().manual_seed(0)
    validation = sample_batch(held_out, 16 * BATCH, CONTEXT, sampler)
    for _ in range(steps):
        inputs, targets = sample_batch(text, BATCH, CONTEXT, sampler)
        next_byte_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    with torch.no_grad():
        return next_byte_loss(model(validation[0]), validation[1]).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--rates", type=float, nargs="+", default=[0.005 * 2**n for n in range(6)])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--matrices", default="muon", help="Hybrid's algorithm for them")
    parser.add_argument("--no-mup", action="store_true")
    args = parser.parse_args()
    for width in args.widths:
        losses = {rate: final_loss(args, width, rate) for rate in args.rates}
        cells = ", ".join(f"{rate:g}: {loss:.3f}" for rate, loss in losses.items())
        print(f"width {width}: {cells}; best {min(losses, key=losses.__getitem__):g}", flush=True)


if __name__ == "__main__":
    main()
