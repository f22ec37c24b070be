"""GradScaler around wrappers, subclasses and hooks gives what it gives with torch's optimizers."""

import pytest
import torch
from torch import nn

import static_optim
from static_optim import KFAC
from tests.support import DEVICE


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def clip(optimizer, *_):
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)


def overriding(optimizer):
    class Clipped(type(optimizer)):
        def step(self, closure=None):
            clip(self)
            return super().step(closure)

    optimizer.__class__ = Clipped
    return optimizer


def hooked(optimizer):
    optimizer.register_step_pre_hook(clip)
    return optimizer


def patched(optimizer):
    step = optimizer.step
    optimizer.step = lambda: clip(optimizer) or step()
    return optimizer


def run(build, scale=1024.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).to(DEVICE)
    optimizer, scaler = build(model), torch.amp.GradScaler(DEVICE, init_scale=scale)
    for step in range(4):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(8, 4).to(DEVICE)).square().mean()).backward()
        if step == 1:
            model[0].weight.grad[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
    return list(model.parameters())


wrapped = pytest.mark.parametrize("wrap", [Forwarding, overriding, hooked, patched])


@wrapped
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_the_weights_are_torchs(wrap, name):
    ours, theirs = (
        run(lambda model, library=library: wrap(getattr(library, name)(model.parameters(), 0.1)))
        for library in (static_optim, torch.optim)
    )
    torch.testing.assert_close(ours, theirs)


@wrapped
def test_kfacs_factors_do_not_depend_on_the_scale(wrap):
    def build(model):
        return wrap(KFAC(model, 0.1, TCov=1, stat_decay=0.5))

    torch.testing.assert_close(run(build, 1024.0), run(build, 1.0))


def test_only_the_scaler_is_told_that_it_need_not_unscale():
    """Lightning asks too, and would then refuse to clip."""
    assert not static_optim.SGD(nn.Linear(1, 1).parameters())._step_supports_amp_scaling
