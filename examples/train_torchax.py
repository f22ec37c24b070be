"""Train a Hugging Face Llama through torchax with Hybrid, sharded over JAX's devices, and resume.

JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4 python examples/train_torchax.py
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import torch
import torchax
from gpt import VOCABULARY, load_text, next_byte_loss, sample_batch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import Tensor, nn
from torchax.interop import jax_jit, torch_view
from torchax.train import make_train_step
from transformers import LlamaConfig, LlamaForCausalLM

from static_optim import Hybrid, schedules
from static_optim_backends.torchax import as_optax

BATCH_SIZE, CONTEXT = 16, 32


def new_model(args: argparse.Namespace) -> nn.Module:
    torch.manual_seed(0)
    sizes = dict(hidden_size=args.width, intermediate_size=2 * args.width, num_attention_heads=4)
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=args.depth, **sizes)
    config._attn_implementation = "eager"
    return LlamaForCausalLM(config)


def settings(args: argparse.Namespace) -> dict:
    return dict(lr=schedules.Linear(0.01, 0.001, args.steps), max_grad_norm=1.0)


def batches(steps: range) -> Iterator[tuple[Tensor, Tensor]]:
    text = load_text()[0]
    for step in steps:
        yield sample_batch(text, BATCH_SIZE, CONTEXT, torch.Generator().manual_seed(step))


def train(args: argparse.Namespace, checkpoint: Path) -> list[float]:
    """Goes on from the checkpoint if it exists, and otherwise saves it halfway."""
    env, mesh, model = torchax.default_env(), Mesh(jax.devices(), ("data",)), new_model(args)
    saved = torch.load(checkpoint, weights_only=True) if checkpoint.exists() else None
    if saved:
        model.load_state_dict(saved["model"])

    def spread(tensor: Tensor, *axes: str) -> Tensor:
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        return torch_view(jax.device_put(env.t2j_copy(tensor.detach()), sharding))

    weights = {name: spread(param, "data") for name, param in model.named_parameters()}
    buffers = {name: spread(buffer) for name, buffer in model.named_buffers()}
    optimizer = as_optax(Hybrid, model=model, **settings(args))
    state = (
        optimizer.from_state_dict(saved["optimizer"], weights) if saved else optimizer.init(weights)
    )

    def logits_of(weights: dict, buffers: dict, inputs: Tensor) -> Tensor:
        return torch.func.functional_call(model, weights | buffers, inputs, {"use_cache": False})[0]

    step = jax_jit(
        make_train_step(logits_of, next_byte_loss, optimizer), {"donate_argnums": (0, 2)}
    )
    losses, half = [], args.steps // 2
    for batch in batches(range(half if saved else 0, args.steps)):
        loss, weights, state = step(weights, buffers, state, *(spread(x, "data") for x in batch))
        losses.append(float(loss.jax()))
        if len(losses) == half and not saved:
            on_cpu = {name: weight.torch() for name, weight in weights.items()}
            torch.save({"model": on_cpu, "optimizer": optimizer.to_state_dict(state)}, checkpoint)
    return losses


def train_eagerly(args: argparse.Namespace) -> list[float]:
    """The same run in plain PyTorch, on the CPU."""
    optimizer, losses = Hybrid(model := new_model(args), **settings(args)), []
    for inputs, targets in batches(range(args.steps)):
        (loss := next_byte_loss(model(inputs).logits, targets)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(argv: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="default: %(default)s")
    parser.add_argument("--width", type=int, default=64, help="default: %(default)s")
    parser.add_argument("--depth", type=int, default=2, help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.steps < 2:
        parser.error("--steps must be at least 2")

    print(f"{jax.device_count()} devices of kind {jax.devices()[0].device_kind}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "halfway.pt"
        runs = {"torchax": train(args, path), "resumed": train(args, path)}
    runs["eager"] = train_eagerly(args)
    for label, losses in runs.items():
        print(f"{label}: loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    return runs


if __name__ == "__main__":
    main()
