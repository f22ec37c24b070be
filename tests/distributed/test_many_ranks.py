"""A rank's costs as the ranks grow, under a fake process group."""

import pytest

from benchmarks.many_ranks import ALGORITHMS, costs
from benchmarks.workloads import llama

SHAPES = [*llama(1024, 256, 2048, layers=2), (16384, 1024)]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_state_falls_with_the_ranks_and_nothing_rises(name):
    few, many = costs(name, 8, SHAPES), costs(name, 256, SHAPES)
    assert many["state"] < few["state"] / 30
    for key in ("operators", "collectives", "sent"):
        assert 0 < many[key] <= 1.1 * few[key], key
