"""Every exported optimizer is static under torch.compile."""

import inspect

import pytest

from static_optim_checks import assert_static, exported_optimizers

OPTIMIZERS = exported_optimizers()


def test_the_exports_are_found():
    assert {"AdamW", "Lamb", "Muon", "SophiaG"} <= OPTIMIZERS.keys()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_is_static(name):
    # More sweeps repeat the same operators, at length. The matrix on XLA keeps the default.
    has_sweeps = "sweeps" in inspect.signature(OPTIMIZERS[name]).parameters
    assert_static(OPTIMIZERS[name], arguments={"sweeps": 1} if has_sweeps else {})
