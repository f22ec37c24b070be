"""Real DeepSpeed, on the CPU with one gloo rank."""

import importlib.util
import os

import pytest
import torch

import static_optim
from tests.distributed import ranks
from tests.stacks.common import ADAMW, loss_of, tiny_gpt2, two_groups

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed"),
    pytest.mark.parametrize("world", [1]),
    pytest.mark.parametrize("stage", [1, 2, 3]),
]


@pytest.fixture(scope="module", autouse=True)
def in_a_process_that_ends_with_them():
    yield
    if group := ranks.started.get(1):
        group.stop()


def engine_for(stage, algorithm, **settings):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0", RANK="0", WORLD_SIZE="1")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
    model = tiny_gpt2()
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "sub_group_size": 2000,
            **dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 10_000),
        },
    }
    optimizer = algorithm(two_groups(model), **settings)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, seeds):
    losses = []
    for seed in seeds:
        engine.backward(loss := loss_of(engine, seed % 2))
        engine.step()
        losses.append(loss.detach())
    return losses


def test_training_and_a_resume_equal_torchs(world, stage, tmp_path):
    expected = train(engine_for(stage, torch.optim.AdamW, **ADAMW), range(8))
    first, second = (engine_for(stage, static_optim.AdamW, **ADAMW) for _ in range(2))
    losses = train(first, range(4))
    first.save_checkpoint(tmp_path)
    second.load_checkpoint(tmp_path)
    torch.testing.assert_close(losses + train(second, range(4, 8)), expected)
    assert expected[-1] < expected[1] - 0.3


def test_what_needs_whole_tensors_is_refused(world, stage):
    for algorithm, options in (
        (static_optim.Lamb, {}),
        (static_optim.AdamW, dict(max_grad_norm=1)),
    ):
        with pytest.raises(ValueError, match="cannot see across the shards of DeepSpeed"):
            train(engine_for(stage, algorithm, **options), [0])


def test_an_average_that_would_not_reach_the_model_is_refused(world, stage):
    train(engine := engine_for(stage, static_optim.ScheduleFreeAdamW), [0])
    with pytest.raises(RuntimeError, match="out of the optimizer's reach"):
        engine.basic_optimizer.eval()
