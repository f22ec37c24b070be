"""FSDP2 on NCCL. One GPU allows one rank, whose shards are whole; gloo's tests cut them."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

from static_optim.backends.dtensor.collectives import exchange, sum_over_ranks
from static_optim.backends.dtensor.layout import mesh_axis
from tests.distributed.common import assert_same_run
from tests.distributed.test_models import VOCABULARY, Model, optimizer_for

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def mesh():
    torch.cuda.set_device(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        yield init_device_mesh("cuda", (1,))
        dist.destroy_process_group()


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Hybrid"])
def test_fsdp_steps_through_the_kernels(mesh, name):
    models = [Model(dtype=torch.float32).cuda() for _ in range(2)]
    fully_shard(models[0], mesh=mesh)
    optimizers = [optimizer_for(name, model, max_grad_norm=0.5) for model in models]
    for tokens, targets in torch.randint(VOCABULARY, (3, 2, 8), device="cuda"):
        for model, optimizer in zip(models, optimizers, strict=True):
            F.cross_entropy(model(tokens), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert {path.backend for path in optimizers[0].paths()} == {"triton"}
    assert_same_run(*optimizers)


def test_nccl_takes_our_collectives(mesh):
    axis, values = mesh_axis(mesh, 0), torch.randn(2, 3, device="cuda")
    assert torch.equal(exchange(values[:1], (axis,)), values[:1])
    assert torch.equal(sum_over_ranks([values], [(axis,)], "MAX")[0], values)
