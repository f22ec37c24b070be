"""FSDP2 on NCCL. One GPU allows one rank, whose shards are whole; gloo's tests cut them."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.nn import functional as F

from static_optim.backends.dtensor.collectives import Deal, exchange, sum_over_ranks
from static_optim.backends.dtensor.layout import mesh_axis
from tests.distributed.common import assert_same_run
from tests.distributed.ranks import alone_on_the_gpu
from tests.distributed.test_models import VOCABULARY, Model, optimizer_for

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def mesh():
    with alone_on_the_gpu():
        yield init_device_mesh("cuda", (1,))


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Hybrid"])
def test_fsdp_steps_through_the_kernels_or_where_it_is_offloaded(mesh, name, offloaded):
    models = [Model(dtype=torch.float32).cuda() for _ in range(2)]
    policy = CPUOffloadPolicy() if offloaded else OffloadPolicy()
    fully_shard(models[0], mesh=mesh, offload_policy=policy)
    device = "cpu" if offloaded else "cuda"
    models[1].to(device)
    optimizers = [optimizer_for(name, model, max_grad_norm=0.5) for model in models]
    for tokens, targets in torch.randint(VOCABULARY, (3, 2, 8), device="cuda"):
        F.cross_entropy(models[0](tokens), targets).backward()
        for sharded, whole in zip(*(model.parameters() for model in models), strict=True):
            whole.grad = None if sharded.grad is None else sharded.grad.to_local().clone()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert offloaded or {path.backend for path in optimizers[0].paths()} == {"triton"}
    for sharded, whole in zip(*(model.parameters() for model in models), strict=True):
        torch.testing.assert_close(sharded.to_local(), whole)
    if not offloaded:
        assert_same_run(*optimizers)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_nccl_takes_our_collectives_from_either_device(mesh, device):
    axes, values = (mesh_axis(mesh, 0),), torch.randn(2, 3, device=device)
    assert torch.equal(exchange(values[:1], axes), values[:1])
    assert torch.equal(sum_over_ranks([values], [axes], "MAX")[0], values)
    deal = Deal(2, axes)
    assert torch.equal(deal.from_owners(deal.to_owners(values)), values)
