"""Schedule-free AdamW, AdEMAMix and Prodigy against the libraries that define them."""

import importlib

import pytest
import torch
from torch import nn

from static_optim import AdEMAMix, Hybrid, Prodigy, ScheduleFreeAdamW
from tests.support import (
    DEVICE,
    PATHS,
    assert_identical,
    compile_counted,
    on_path,
    parameters,
    random_tensors,
    relative_error,
    snapshot,
    through_a_file,
)

SHAPES = [(5, 7), (6,), (2, 3, 4)]
ORACLES = {
    ScheduleFreeAdamW: ("schedulefree", "AdamWScheduleFree", {}),
    AdEMAMix: ("pytorch_optimizer", "AdEMAMix", dict(weight_decouple=True)),
    Prodigy: ("prodigyopt", "Prodigy", {}),
}
CASES = [
    (ScheduleFreeAdamW, dict(lr=0.05, weight_decay=0.1, warmup_steps=5, r=0.5, weight_lr_power=1)),
    (AdEMAMix, dict(lr=0.05, betas=(0.8, 0.9, 0.99), alpha=3, t_alpha_beta3=9, weight_decay=0.1)),
    (Prodigy, dict(weight_decay=0.1, use_bias_correction=True, safeguard_warmup=True, d0=1e-3)),
    (Prodigy, dict(weight_decay=0.1, decouple=False, growth_rate=1.2, slice_p=3, d0=1e-3)),
    (Prodigy, dict(betas=(0.0, 0.9), beta3=0.8, d_coef=0.5, eps=1e-2, d0=1e-2)),
]


def oracle(algorithm, params, **settings):
    module, name, fixed = ORACLES[algorithm]
    pytest.importorskip(module)
    optimizer = getattr(importlib.import_module(module), name)(params, **settings, **fixed)
    getattr(optimizer, "train", lambda: None)()
    return optimizer


def descend(optimizer, steps, step=None, is_idle=lambda step, index: False, warms_up=False):
    """On a noisy bowl, since Prodigy's estimate grows only where there is progress."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for count in steps:
        noise = random_tensors([param.shape for param in params], count)
        for index, param in enumerate(params):
            grad = param.detach() - 3 + noise[index].to(param.dtype)
            param.grad = None if is_idle(count, index) else grad
        for group in optimizer.param_groups if warms_up else ():
            group["lr"] = optimizer.defaults["lr"] * min(count / 4, 1 - count / 50)
        (step or optimizer.step)()
    return flat(params)


def flat(params):
    return nn.utils.parameters_to_vector(params).detach()


@pytest.mark.parametrize("algorithm", ORACLES)
def test_the_defaults_give_the_oracles_steps(algorithm):
    ours = algorithm(parameters(SHAPES, torch.float64))
    theirs = oracle(algorithm, parameters(SHAPES, torch.float64))
    torch.testing.assert_close(
        descend(ours, range(60)), descend(theirs, range(60)), rtol=1e-9, atol=1e-9
    )


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("algorithm", "settings"), CASES)
def test_each_path_follows_the_oracle_from_a_rate_of_zero(algorithm, settings, path):
    shapes, start = SHAPES[:2], flat(parameters(SHAPES[:2]))
    ours, step = on_path(path, algorithm, parameters(shapes), **settings)
    theirs = oracle(algorithm, [nn.Parameter(p.double()) for p in parameters(shapes)], **settings)
    actual = descend(ours, range(12), step, warms_up=True)
    assert relative_error(actual - start, descend(theirs, range(12), warms_up=True) - start) < 3e-4


@pytest.mark.parametrize("compiled", [False, True])
def test_prodigy_has_one_estimate_for_parameters_that_take_turns(compiled):
    def is_idle(step, index):
        return step % 2 == index % 2

    shapes = [(3,)] * 16  # enough to be packed
    ours, theirs = (
        make(Prodigy, parameters(shapes, torch.float64), d0=1e-3)
        for make in (lambda kind, params, d0: kind(params, d0=d0), oracle)
    )
    step = compile_counted(ours.step)[0] if compiled else None
    actual, expected = (
        descend(ours, range(20), step, is_idle),
        descend(theirs, range(20), None, is_idle),
    )
    torch.testing.assert_close(actual, expected)
    estimates = [float(held["d"]) for held in ours.state.values()]
    assert estimates == pytest.approx([theirs.param_groups[0]["d"]] * 16) and estimates[0] > 2e-3


@pytest.mark.parametrize("how", ["added", "unfrozen"])
def test_a_parameter_that_joins_prodigy_later_gets_its_estimate(how):
    def run(make):
        *params, late = parameters(SHAPES, torch.float64)
        optimizer = make(params + [late.requires_grad_(False)] * (how == "unfrozen"))
        descend(optimizer, range(15), is_idle=lambda step, index: index == 2)
        late.requires_grad_()
        if how == "added":
            optimizer.add_param_group({"params": [late]})
        return descend(optimizer, range(15, 20))

    torch.testing.assert_close(run(Prodigy), run(lambda params: oracle(Prodigy, params)))


def test_prodigy_refuses_shards_that_it_cannot_add_up():
    with pytest.raises(ValueError, match="only a DTensor tells"):
        Prodigy(parameters(), fsdp_in_use=True)
    with pytest.raises(ValueError, match="growth_rate must be at least 1"):
        Prodigy(parameters(), growth_rate=0.5)


# Schedule-free AdamW's two modes


def trained(dtype=torch.float32, **options):
    optimizer = ScheduleFreeAdamW(params := parameters(SHAPES, dtype), lr=0.05, **options)
    descend(optimizer, range(8))
    return optimizer, params


def test_eval_gives_the_oracles_average():
    ours, params = trained()
    theirs = oracle(ScheduleFreeAdamW, expected := parameters(SHAPES), lr=0.05)
    before = descend(theirs, range(8))
    for optimizer in (ours, ours, theirs):  # a second call changes nothing
        optimizer.eval()
    assert relative_error(flat(params) - before, flat(expected) - before) < 1e-3


def test_eval_before_the_first_step_changes_nothing():
    ScheduleFreeAdamW(params := parameters()).eval()
    assert_identical(params, parameters())


@pytest.mark.parametrize(
    "options",
    [{}, dict(compensate=False), dict(state_dtype=torch.bfloat16), dict(state_dtype=torch.int8)],
)
def test_round_trips_leave_half_precision_weights_as_they_were(options):
    optimizer, params = trained(torch.bfloat16, **options)
    before, weights = snapshot(optimizer), flat(params)
    for _ in range(3):
        optimizer.eval()
        assert not torch.equal(flat(params), weights)
        optimizer.train()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_in_eval_mode_is_refused_and_the_graph_is_kept(compiled):
    optimizer, _ = trained()
    step, counter = compile_counted(optimizer.step) if compiled else (optimizer.step, None)
    step()
    optimizer.eval()
    before = snapshot(optimizer)
    with pytest.raises(Exception, match=r"call its train\(\) first"):
        step()
    assert_identical(snapshot(optimizer), before)
    optimizer.train()
    step()
    assert optimizer.global_step == 10 and (not compiled or counter.frame_count == 1)


@pytest.mark.parametrize("saved_in", ["train", "eval"])
@pytest.mark.parametrize("loaded_in", ["train", "eval"])
def test_a_checkpoint_keeps_the_mode(saved_in, loaded_in):
    optimizer, params = trained()
    getattr(optimizer, saved_in)()
    weights, saved = through_a_file((flat(params), optimizer.state_dict()))
    optimizer.train()
    expected = descend(optimizer, range(8, 11))

    getattr(optimizer, loaded_in)()
    for param, part in zip(params, weights.split([p.numel() for p in params]), strict=True):
        param.detach().copy_(part.view_as(param))
    optimizer.load_state_dict(saved)
    optimizer.train()
    torch.testing.assert_close(descend(optimizer, range(8, 11)), expected)


def test_hybrid_refuses_an_algorithm_whose_average_it_could_not_show():
    with pytest.raises(ValueError, match="ScheduleFreeAdamW, which has more to it"):
        Hybrid(nn.Linear(2, 2).to(DEVICE), others="schedulefreeadamw")
