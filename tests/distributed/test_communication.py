"""The collectives of one step, as gloo reports them. docs/distributed.md gives the formulas."""

import pytest
from torch.distributed.tensor import Replicate, Shard

from static_optim.rules import matrices
from tests.distributed.common import LAYOUTS, RULES, Twins, collectives
from tests.support import MATRICES_ONLY

ROWS, COLUMNS = LAYOUTS[2]
BOTH_AXES, FIRST_AXIS = ((2, 2), [Shard(0), Shard(1)]), ((2, 2), [Shard(0), Replicate()])
on_two, on_four = (pytest.mark.parametrize("world", [world]) for world in (2, 4))


def one_step(name, specs, **settings):
    twins = Twins(name, specs, **settings).train(1)
    twins.set_gradients()
    with collectives() as seen:
        twins.optimizer.step()
    twins.reference.step()
    twins.assert_agree()
    return seen


@on_two
def test_elementwise_rules_send_nothing(world):
    for name in sorted(set(RULES) - {"Lamb", "Adafactor", "Prodigy", "SOAP", *MATRICES_ONLY}):
        assert one_step(name, [((6, 8), ROWS)]) == [], name


@on_four
def test_the_norm_takes_one_all_reduce_for_each_axis(world):
    specs = [((6, 8), BOTH_AXES)] * 3 + [((6, 8), FIRST_AXIS)] * 3
    seen = one_step("AdamW", specs, max_grad_norm=1.0, skip_nonfinite=True)
    assert seen == [("all_reduce", 2), ("all_reduce", 1)]


@on_four
def test_lamb_takes_one_all_reduce_for_each_axis(world):
    specs = [((6, 8), BOTH_AXES)] * 3 + [((6, 8), FIRST_AXIS)] * 2 + [((6, 8), None)]
    assert one_step("Lamb", specs) == [("all_reduce", 2 * 5), ("all_reduce", 2 * 3)]


@on_two
def test_sinkhorn_sends_only_row_and_column_statistics(world):
    rows, columns, steps = 10, 6, 5
    by_rows = one_step("Sinkhorn", [((rows, columns), ROWS)] * 2, steps=steps)
    assert by_rows == [("all_reduce", 2)] + [("all_reduce", 2 * columns)] * (steps // 2)
    by_columns = one_step("Sinkhorn", [((rows, columns), COLUMNS)], steps=steps)
    assert by_columns == [("all_reduce", rows)] * (2 + steps // 2)


@on_two
def test_adafactor_takes_two_all_reduces(world):
    columns = 6
    seen = one_step("Adafactor", [((10, columns), ROWS)] * 3)
    assert seen == [("all_reduce", 3 * (columns + 2)), ("all_reduce", 3)]


@on_four
@pytest.mark.parametrize(("layout", "axes"), [(LAYOUTS[4][0], 1), (BOTH_AXES, 2)])
def test_muon_gathers_each_matrix_once_and_shares_the_work(world, layout, axes):
    orthogonalised, original = [], matrices.as_matrices

    def noting(stack, matrix):
        if stack.ndim == 3:  # not the one that is traced, nor the reference's
            orthogonalised.append(tuple(stack.shape))
        return original(stack, matrix)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrices, "as_matrices", noting)
        seen = one_step("Muon", [((8, 4), layout), ((8, 12), layout)] * world)
    assert orthogonalised == [(1, 8, 12), (1, 8, 4)] * 2  # on every rank, in each of two steps
    assert seen == [("all_to_all", 8 * 12)] * 2 * axes + [("all_to_all", 8 * 4)] * 2 * axes


@on_two
def test_muon_sends_nothing_for_experts(world):
    assert one_step("Muon", [((3, 4, 6), ROWS)], stacked=True) == []


@on_two
def test_what_normuon_prodigy_and_the_cautious_mask_add(world):
    specs = [((8, 6), ROWS)] * 2
    assert one_step("NorMuon", specs) == [("all_to_all", 48)] * 2 + [("all_reduce", 4)]
    assert one_step("Prodigy", specs) == [("all_reduce", 4)]
    assert one_step("AdamW", specs, cautious=True) == [("all_reduce", 2)]
