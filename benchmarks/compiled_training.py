"""Hugging Face's GPT-2, trained eagerly and compiled: python -m benchmarks.compiled_training

Model and step are compiled with `fullgraph=True`, and neither may compile twice. Both runs start
from the same weights and see the same batches, which are bytes of Python's standard library.
"""

import argparse
import multiprocessing
import sysconfig
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

import static_optim

BATCH, CONTEXT = 8, 256
OPTIMIZERS = {
    "ASGD": lambda model: static_optim.ASGD(model.parameters(), 0.05, max_grad_norm=1.0),
    "Lamb": lambda model: static_optim.Lamb(model.parameters(), 3e-3),
    "SophiaG": lambda model: static_optim.SophiaG(
        model.parameters(), 5e-5, bs=BATCH * CONTEXT, hessian_interval=10, max_grad_norm=1.0
    ),
    "Hybrid": lambda model: static_optim.Hybrid(model, 5e-4),
    "Hadron": lambda model: static_optim.Hadron(model, 3e-3),
}
PARTS = ("model", "step")
WINDOW = 20  # the steps over which losses are averaged
TOLERANCE = 0.02


def losses(name: str, compiles: bool, args: argparse.Namespace) -> torch.Tensor:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = GPT2Config(n_layer=args.layers, use_cache=False, **dropouts)
    with torch.device(args.device):
        model = GPT2LMHeadModel(config)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)
    starts = torch.randint(len(text) - CONTEXT, (args.steps, BATCH, 1))
    batches = text[starts + torch.arange(CONTEXT)].to(args.device, torch.int64)

    optimizer = OPTIMIZERS[name](model)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=WINDOW)

    def loss_on(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(args.device, torch.bfloat16):
            logits = model(tokens).logits
        return torch.nn.functional.cross_entropy(
            logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten()
        )

    wrap = partial(torch.compile, fullgraph=True, disable=not compiles)
    parts = {"model": loss_on, "step": optimizer.step}
    forward, step = (wrap(part) if key in args.parts else part for key, part in parts.items())
    history = []
    for tokens in batches:
        (loss := forward(tokens)).backward()
        step()
        optimizer.zero_grad()
        warm_up.step()
        history.append(loss.detach())
    return torch.stack(history).cpu()


def follows(args: argparse.Namespace, name: str) -> bool:
    warnings.simplefilter("ignore")
    torch._dynamo.config.error_on_recompile = True
    eager, compiled = (losses(name, each, args).view(-1, WINDOW).mean(1) for each in (False, True))
    gap = float((compiled / eager - 1).abs().max())
    print(
        f"{name}: from {eager[0]:.3f} to {eager[-1]:.3f} in eager mode, and from {compiled[0]:.3f} "
        f"to {compiled[-1]:.3f} compiled. The largest gap in {WINDOW} steps' mean is {gap:.2%}.",
        flush=True,
    )
    if not gap <= TOLERANCE:
        print(f"eager {eager}\ncompiled {compiled}", flush=True)
    return gap <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="to compile")
    parser.add_argument("--steps", type=int, default=200, help=f"a multiple of {WINDOW}")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    args = parser.parse_args()
    with ProcessPoolExecutor(len(args.optimizers), multiprocessing.get_context("spawn")) as pool:
        verdicts = list(pool.map(partial(follows, args), args.optimizers))
    if not all(verdicts):
        raise SystemExit(f"A compiled run is more than {TOLERANCE:.0%} from its eager one.")


if __name__ == "__main__":
    main()
