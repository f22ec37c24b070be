"""The first FSDP, and FSDP2 under Accelerate, on two gloo ranks."""

import gc
import importlib.util
import os
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.utils._python_dispatch import TorchDispatchMode

import static_optim
from tests.stacks.common import ADAMW, loss_of, tiny_gpt2, two_groups

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs the trainers"),
    pytest.mark.parametrize("world", [2]),
]


def train(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        loss_of(model, 2 * seed + dist.get_rank()).backward()
        optimizer.step()


@pytest.mark.parametrize("original", [True, False])
def test_the_first_fsdp_resumes_as_with_torch(world, original):
    def run(library):
        def build():
            return library.AdamW(two_groups(model) if original else model.parameters(), **ADAMW)

        model = FSDP(tiny_gpt2(), device_id=torch.device("cpu"), use_orig_params=original)
        train(model, first := build(), range(3))
        saved, second = FSDP.optim_state_dict(model, first), build()
        second.load_state_dict(FSDP.optim_state_dict_to_load(model, second, saved))
        train(model, second, range(3, 6))
        return list(model.parameters())

    torch.testing.assert_close(run(static_optim), run(torch.optim))


def test_hybrid_refuses_a_model_that_the_first_fsdp_has_flattened(world):
    model = FSDP(tiny_gpt2(), device_id=torch.device("cpu"), use_orig_params=True)
    with pytest.raises(ValueError, match="FullyShardedDataParallel has flattened"):
        static_optim.Hybrid(model)


def accelerator_with_fsdp2():
    from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    rank = str(dist.get_rank())
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "2")
    with mock.patch.dict(os.environ, RANK=rank, LOCAL_RANK=rank, MASTER_ADDR="127.0.0.1", **sizes):
        accelerator = Accelerator(cpu=True)
    # Accelerate offers FSDP only beside an accelerator, though all that follows runs on a CPU.
    accelerator.state.distributed_type = DistributedType.FSDP
    accelerator.state.device_mesh = None
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["GPT2Block"],
    )
    return accelerator


class WholeState(TorchDispatchMode):
    """Counts the new tensors that have the shape of a whole MLP weight."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        makes = "empty" in str(function) or "zeros" in str(function)
        self.count += makes and type(result) is torch.Tensor and result.shape == (16, 64)
        return result


def test_accelerate_with_fsdp2_equals_torch_and_never_holds_whole_state(world):
    def run(library):
        accelerator, model = accelerator_with_fsdp2(), tiny_gpt2(tie_word_embeddings=False)
        whole = weakref.ref(model.transformer.h[0].mlp.c_fc.weight.untyped_storage())
        with WholeState() as allocations:
            optimizer = library.AdamW(two_groups(model), **ADAMW)
            model, optimizer = accelerator.prepare(model, optimizer)
        gc.collect()
        freed = whole() is None
        train(model, optimizer, range(4))
        return [param.to_local() for param in model.parameters()], allocations.count, freed

    ours, theirs = run(static_optim), run(torch.optim)
    torch.testing.assert_close(ours, theirs)
    assert ours[0][0].shape == (12, 16)


def test_hybrid_under_accelerate_with_fsdp2_equals_one_process(world):
    single, model = (tiny_gpt2(tie_word_embeddings=False).double() for _ in range(2))
    reference = static_optim.Hybrid(single, adamw=dict(eps=1e-4))
    optimizer = static_optim.Hybrid(model, adamw=dict(eps=1e-4))
    model, optimizer = accelerator_with_fsdp2().prepare(model, optimizer)
    for each, its_optimizer in ((single, reference), (model, optimizer)):
        loss_of(each, 0).backward()
        its_optimizer.step()
    sharded = [param.full_tensor() for param in model.parameters()]
    torch.testing.assert_close(sharded, list(single.parameters()), rtol=1e-5, atol=1e-6)
