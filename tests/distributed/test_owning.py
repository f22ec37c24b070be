"""SOAP on shards: its factors are divided among the ranks, and one rank steps each matrix."""

import pytest
import torch

from static_optim.rules import eigenbasis
from tests.distributed.common import LAYOUTS, Twins, assert_same_run, build, mesh_of, whole
from tests.distributed.test_sharing import observed_step
from tests.support import compile_counted

ROWS = LAYOUTS[2][0]
NEAR = dict(rtol=1e-6, atol=1e-8)
on_two, on_four = (pytest.mark.parametrize("world", [world]) for world in (2, 4))


@on_two
def test_each_rank_has_half_of_the_factors_and_of_the_work(world):
    twins = Twins("SOAP", [((6, 4), ROWS)] * 4)
    seen, sizes = observed_step(twins, eigenbasis, "_jacobi_turn")
    assert sum(sizes) == 4  # two sides of two matrices
    assert [name for name, _ in seen] == ["all_to_all", "all_to_all", "all_reduce"]
    held = twins.optimizer.state[twins.sharded[0]]
    assert [held[key].to_local().numel() for key in ("left_basis", "right_factor")] == [18, 8]
    assert "one rank" in twins.optimizer.paths()[0].reason


@on_four
@pytest.mark.parametrize("layout", LAYOUTS[4], ids=str)
def test_uneven_shards_and_more_ranks_than_matrices(world, layout):
    specs = [((5, 3), layout)] * 3 + [((3, 2, 2), layout), ((9, 2), layout)]
    settings = dict(max_factor_size=8, precondition_frequency=2, max_grad_norm=1.0, cautious=True)
    twins = Twins("SOAP", specs, torch.float64, **settings).train(3)
    twins.set_gradients(lambda index, grad: None if index == 0 else grad)
    twins.optimizer.step(), twins.reference.step()
    twins.train(1).assert_agree(**NEAR)


@on_two
def test_in_one_graph_that_skips_and_keeps_statistics(world):
    settings = dict(precondition_frequency=2, skip_nonfinite=True, statistics=True, ema=0.9)
    twins = Twins("SOAP", [((5, 3), ROWS)] * 3, torch.float64, **settings)
    step, counter = compile_counted(twins.optimizer.step)
    twins.train(2, step).set_gradients(lambda index, grad: grad / index)
    step(), twins.reference.step()
    twins.train(2, step).assert_agree(**NEAR)
    assert counter.frame_count == 1 and twins.optimizer.skipped_steps == 1


@on_two
@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16, torch.int8])
def test_small_weights_and_state(world, state_dtype):
    twins = Twins("SOAP", [((6, 4), ROWS)] * 2, torch.bfloat16, state_dtype=state_dtype).train(3)
    actual = [whole(param) for param in twins.sharded]
    torch.testing.assert_close(actual, twins.single, rtol=0.01, atol=0.004)


@on_two
def test_whole_factors_load_as_earlier_releases_saved_them(world):
    twins = Twins("SOAP", [((5, 4), ROWS)] * 2, torch.float64).train(2)
    saved = twins.optimizer.state_dict()
    for held in saved["state"].values():
        held |= {key: whole(x) for key, x in held.items() if key.startswith(("left", "right"))}
    twins.optimizer = build("SOAP", twins.sharded)
    twins.optimizer.load_state_dict(saved)
    assert_same_run(twins.train(2).optimizer, twins.reference, **NEAR)


@on_four
def test_replicas_of_shards_share_the_tracking_too(world):
    twins = Twins("SOAP", [((5, 4), LAYOUTS[4][2])] * 5, torch.float64)
    twins.optimizer.share_matrix_work(mesh_of(2, 2).get_group(0))
    twins.train(3).assert_agree(**NEAR)
