"""`follow` beside FSDP2, which puts gathered copies in the model while it runs."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from static_optim import AdamW
from tests.distributed.test_packed import network


@pytest.mark.parametrize("world", [2])
def test_a_model_that_is_sharded_in_the_middle_of_a_run_is_followed(world):
    model, twin = network(), network()
    optimizer, reference = AdamW(model.parameters(), 0.1), torch.optim.AdamW(twin.parameters(), 0.1)
    optimizer.follow(model)
    for index, batch in enumerate(torch.randn(4, 8, 6)):
        if index == 2:
            fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
        for own, its_optimizer in ((model, optimizer), (twin, reference)):
            loss = own(batch).square().mean()
            its_optimizer.zero_grad()
            loss.backward()
            its_optimizer.step()
    whole = [param.full_tensor() for param in model.parameters()]
    torch.testing.assert_close(whole, list(twin.parameters()))
