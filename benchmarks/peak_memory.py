"""Peak GPU memory of fine-tuning GPT-2 small, by storage: python -m benchmarks.peak_memory

It needs `transformers`. The weights are random, which takes the same memory.
"""

import gc
import tempfile
from functools import partial

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import static_optim
from benchmarks.contenders import Factory

FUSED = partial(torch.optim.AdamW, fused=True)
CASES: dict[str, tuple[torch.dtype, Factory]] = {
    "torch's fused AdamW, float32 weights under autocast": (torch.float32, FUSED),
    "torch's fused AdamW, bfloat16 weights": (torch.bfloat16, FUSED),
    **{
        f"ours, bfloat16 weights, {storage}": (
            torch.bfloat16,
            partial(static_optim.AdamW, state_dtype=storage),
        )
        for storage in (torch.float32, torch.bfloat16, torch.int8)
    },
}


def peak_mib(dtype: torch.dtype, factory: Factory) -> float:
    """Over building, steps on one sequence of 512 tokens, saving and loading."""
    with torch.device("cuda"):
        model, tokens = GPT2LMHeadModel(GPT2Config()).to(dtype), torch.randint(50257, (1, 512))
    torch.cuda.reset_peak_memory_stats()
    optimizer = factory(list(model.parameters()))
    for _ in range(3):
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.float32):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with tempfile.TemporaryFile() as file:
        torch.save(optimizer.state_dict(), file)
        file.seek(0)
        optimizer.load_state_dict(torch.load(file, map_location="cpu"))
    return torch.cuda.max_memory_allocated() / 2**20


if __name__ == "__main__":
    for label, case in CASES.items():
        gc.collect()
        print(f"{label}: {peak_mib(*case):.0f} MiB", flush=True)
