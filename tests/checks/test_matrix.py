"""Every exported optimizer is static under torch.compile."""

import pytest

from static_optim_checks import assert_static, exported_optimizers

OPTIMIZERS = exported_optimizers()


def test_the_exports_are_found():
    assert {"AdamW", "Lamb", "Muon", "SophiaG"} <= OPTIMIZERS.keys()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_is_static(name):
    assert_static(OPTIMIZERS[name])
