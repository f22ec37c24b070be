"""`packed=True` beside the libraries that also lay claim to gradients and weights."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from static_optim import AdamW
from static_optim.program.packs import whole_of


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3))


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize("bucket_views", [False, True])
def test_data_parallel_training_matches_one_process(world, bucket_views):
    model, twin = network(), network()
    parallel = DistributedDataParallel(model, gradient_as_bucket_view=bucket_views)
    optimizer = AdamW(model.parameters(), lr=0.1, packed=True)
    reference = torch.optim.AdamW(twin.parameters(), lr=0.1)
    for batch in torch.randn(4, 8, 6):
        first, second = batch.chunk(world)[torch.distributed.get_rank()].chunk(2)
        with parallel.no_sync():
            (parallel(first).square().mean() / 2).backward()
        (parallel(second).square().mean() / 2).backward()
        twin(batch).square().mean().backward()
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
    assert len({whole_of(param).data_ptr() for param in model.parameters()}) == 1
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()))


@pytest.mark.parametrize("world", [2])
def test_a_sharded_model_is_refused(world):
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (world,)))
    with pytest.raises(ValueError, match="packed=True must own its memory"):
        AdamW(model.parameters(), packed=True)
