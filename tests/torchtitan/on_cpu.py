"""What torchtitan lacks on a CPU: memory counters, an attention kernel and one collective."""

import functools
import os
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional as F
from torch.nn.attention.flex_attention import AuxOutput, create_mask


class Cpu:
    """In place of `torch.cuda`."""

    def __getattr__(self, name):
        answers = {
            "device_count": dist.get_world_size(),
            "current_device": 0,
            "get_device_name": "CPU",
            "get_device_properties": SimpleNamespace(total_memory=2**30),
            "memory_stats": {},
        }
        return lambda *args, **kwargs: answers.get(name)


def attention(q, k, v, *, block_mask, scale, enable_gqa, **unused):
    mask = create_mask(block_mask.mask_mod, 1, 1, q.shape[2], k.shape[2], "cpu")
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa)
    return out, AuxOutput()


@functools.cache
def prepare():
    """Call this on each rank before the rest of torchtitan is imported."""
    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world, HF_HUB_OFFLINE="1")
    torch.autograd.set_multithreading_enabled(False)
    torch.compiler.set_stance("force_eager")  # torchtitan compiles its masks and its loss
    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", Cpu()
    utils.get_local_device = lambda: torch.device("cpu")
    from torchtitan.models.common.attention import FlexInnerAttention

    FlexInnerAttention._compiled_flex_attn = attention


def use_plain_sums(parts):
    """gloo lacks the multiplied sum that FSDP would take."""
    for module in (module for part in parts for module in part.modules()):
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)
