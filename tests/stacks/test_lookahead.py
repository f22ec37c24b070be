"""timm's Lookahead keeps its own keys in our state, groups and defaults."""

import pytest
import torch

import static_optim
from tests.support import compile_counted, parameters, set_gradients, through_a_file

timm_optim = pytest.importorskip("timm.optim")


@pytest.mark.parametrize("compiled", [False, True])
def test_training_and_a_resume_equal_torchs(compiled):
    def run(library):
        params, saved = parameters(), None
        for seeds in (range(5), range(5, 10)):
            inner = library.AdamW([{"params": [param]} for param in params], lr=0.1)
            optimizer = timm_optim.Lookahead(inner, k=3)
            if compiled and library is static_optim:
                inner.step, counter = compile_counted(inner.step)
            if saved:
                optimizer.load_state_dict(saved)
            for seed in seeds:
                set_gradients(params, seed)
                optimizer.step()
            saved = through_a_file(optimizer.state_dict())
        assert not (compiled and library is static_optim) or counter.frame_count == 1
        return params

    torch.testing.assert_close(run(static_optim), run(torch.optim))
