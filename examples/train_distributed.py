"""Train the small GPT under FSDP2, on GPUs or CPUs, and resume on any number of ranks.

torchrun --nproc-per-node 2 examples/train_distributed.py --steps 50
torchrun --nproc-per-node 4 examples/train_distributed.py --steps 100
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gpt import GPT, load_text, next_byte_loss, sample_batch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from static_optim import Hybrid, Optimizer

BATCH_SIZE, CONTEXT = 16, 64  # over all ranks


def contents(model: GPT, optimizer: Optimizer) -> dict[str, Any]:
    weights, state = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": state}


def resume(model: GPT, optimizer: Optimizer, folder: Path) -> None:
    # All state exists before the first step, so there is a tensor to read each shard into.
    saved = contents(model, optimizer)
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )


def latest_checkpoint(folder: Path) -> Path | None:
    """`.metadata` is written last, so a save that was interrupted is passed over."""
    return max((path.parent for path in folder.glob("step-*/.metadata")), default=None)


def train(steps: int, folder: Path, device: str) -> dict[int, float]:
    """Train up to step `steps` and save. Returns the loss of every tenth step and the last."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if BATCH_SIZE % ranks:
        raise SystemExit(f"the number of ranks must divide the batch size, {BATCH_SIZE}")
    torch.manual_seed(0)
    model, mesh = GPT(CONTEXT), init_device_mesh(device, (ranks,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = Hybrid(model, lr=1e-2, max_grad_norm=1.0, skip_nonfinite=True)
    if checkpoint := latest_checkpoint(folder):
        resume(model, optimizer, checkpoint)

    text, losses = load_text()[0], {}
    done = int(optimizer.global_step + optimizer.skipped_steps)
    for step in range(done + 1, steps + 1):
        batch = sample_batch(text, BATCH_SIZE, CONTEXT, torch.Generator().manual_seed(step))
        tokens, targets = (tensor.chunk(ranks)[rank].to(device) for tensor in batch)
        loss = next_byte_loss(model(tokens), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step == steps:
            dist.all_reduce(mean := loss.detach() / ranks)
            losses[step] = mean.item()
            if rank == 0:
                print(f"step {step}: loss {mean:.4f}, gradient norm {optimizer.grad_norm[0]:.4f}")
    if steps > done:
        dcp.save(contents(model, optimizer), checkpoint_id=folder / f"step-{steps:09}")
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50, help="in all, earlier runs included")
    parser.add_argument("--checkpoints", type=Path, default=Path("runs/distributed"))
    arguments = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start this with torchrun")

    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    try:
        train(arguments.steps, arguments.checkpoints, "cuda" if on_gpu else "cpu")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
