"""State follows a model that changes after the optimizer was built, and survives being copied."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import static_optim
from static_optim.algorithms import exported

NAMES = [*exported()]
SETTINGS = {"SGD": dict(momentum=0.9), "SophiaG": dict(bs=4, hessian_interval=2)}
# One of each kind of state: elementwise, scalar, factored, per layer and routed
KINDS = ["AdamW", "ASGD", "Adafactor", "KFAC", "Hybrid"]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4, bias=False), nn.Tanh(), nn.Linear(4, 2, bias=False))


def build(name, model):
    subject = model if name in ("KFAC", "Hadron", "Hybrid") else model.parameters()
    return getattr(static_optim, name)(subject, lr=0.02, **SETTINGS.get(name, {}))


def backward(model, step=0):
    param = next(model.parameters())
    inputs = torch.randn(5, 3, generator=torch.Generator().manual_seed(step))
    model(inputs.to(param.device, param.dtype)).square().mean().backward()


def train(model, optimizer, steps, step=None):
    for index in steps:
        backward(model, index)
        (step or optimizer.step)()
        optimizer.zero_grad()
    return model, optimizer


def fresh_run(name, steps, dtype=torch.float32):
    model = network().to(dtype)
    return train(model, build(name, model), range(steps))


def assert_same(run, expected, **tolerances):
    (model, optimizer), (other_model, other_optimizer) = run, expected
    tolerances = tolerances or dict(rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), other_model.state_dict(), **tolerances)
    states = optimizer.state_dict()["state"], other_optimizer.state_dict()["state"]
    torch.testing.assert_close(*states, **tolerances)
    assert int(optimizer.global_step) == int(other_optimizer.global_step) > 0
    assert set(optimizer.state) == set(model.parameters())


def on_meta(name):
    with torch.device("meta"):
        model = network()
    return model, build(name, model)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_cast_before_training(name, dtype):
    model = network()
    optimizer = build(name, model)
    run = train(model.to(dtype), optimizer, range(3))
    assert_same(run, fresh_run(name, 3, dtype))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("swaps_tensors", [False, True])
def test_cast_midway_keeps_the_values(name, swaps_tensors):
    model, optimizer = fresh_run(name, 2)
    torch.__future__.set_swap_module_params_on_conversion(swaps_tensors)
    try:
        model.double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    run = train(model, optimizer, range(2, 4))
    assert_same(run, fresh_run(name, 4, torch.float64), rtol=1e-3, atol=1e-5)


def test_state_takes_a_new_memory_format():
    model = nn.Conv2d(2, 3, 2, bias=False)
    optimizer = static_optim.SGD(model.parameters(), momentum=0.5)
    grad = torch.randn_like(model.weight)
    for memory_format in (torch.contiguous_format, torch.channels_last):
        model.to(memory_format=memory_format).weight.grad = grad
        optimizer.step()
    buffer = optimizer.state[model.weight]["momentum_buffer"]
    assert buffer.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(buffer, 1.5 * grad)


@pytest.mark.gpu
@pytest.mark.parametrize("name", KINDS)
def test_moved_to_the_gpu_and_back(name):
    model, optimizer = fresh_run(name, 1)
    train(model.cuda(), optimizer, range(1, 3))
    assert all(tensor.is_cuda for held in optimizer.state.values() for tensor in held.values())
    run = train(model.cpu(), optimizer, range(3, 4))
    assert_same(run, fresh_run(name, 4), rtol=0.05, atol=2e-3)  # Muon iterates in bfloat16 there


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("assign", [False, True], ids=["to_empty", "assign"])
def test_materialised_from_meta(name, assign):
    model, optimizer = on_meta(name)
    if not assign:
        model.to_empty(device="cpu")
    model.load_state_dict(network().state_dict(), assign=assign)
    assert_same(train(model, optimizer, range(3)), fresh_run(name, 3))


def test_materialised_under_a_scheduler_a_scaler_and_a_compiler():
    def finish(model, optimizer, scheduler, step):
        scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
        scaler.scale(torch.ones(()))
        backward(model)
        scaler.step(optimizer)
        scheduler.step()
        return train(model, optimizer, range(2), step)

    model, optimizer = on_meta("SGD")
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = torch.compile(optimizer.step, fullgraph=True, backend="eager")
    model.to_empty(device="cpu").load_state_dict(network().state_dict())
    plain = fresh_run("SGD", 0)
    expected = finish(*plain, torch.optim.lr_scheduler.ExponentialLR(plain[1], 0.5), None)
    assert_same(finish(model, optimizer, scheduler, step), expected)


def test_a_checkpoint_loads_once_the_model_is_materialised():
    trained, saved = fresh_run("AdamW", 2)
    model, optimizer = on_meta("AdamW")
    with pytest.raises(ValueError, match="materialise the model first"):
        optimizer.load_state_dict(saved.state_dict())
    model.to_empty(device="cpu").load_state_dict(trained.state_dict())
    optimizer.load_state_dict(saved.state_dict())
    assert_same(train(model, optimizer, range(2, 4)), fresh_run("AdamW", 4))


def test_tied_weights_must_be_tied_again():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    model[1].weight = model[0].weight
    optimizer = build("AdamW", model)
    model.to_empty(device="cpu")
    with pytest.raises(RuntimeError, match="tied parameter 'weight' has become 2"):
        train(model, optimizer, range(1))
    model[1].weight = model[0].weight
    train(model, optimizer, range(1))
    assert [int(held["step"]) for held in optimizer.state.values()] == [1]


# Where state cannot follow


def test_a_parameter_of_another_shape_is_an_error():
    model, optimizer = on_meta("AdamW")
    model.to_empty(device="cpu")
    model[2].weight = nn.Parameter(torch.ones(7, 4))
    with pytest.raises(RuntimeError, match=r"replaced its parameter 'weight'.*Build the optimizer"):
        train(model, optimizer, range(1))

    optimizer.param_groups[0]["params"] = list(model.parameters())  # as the error says
    optimizer.step()
    assert optimizer.state[model[2].weight]["exp_avg"].shape == (7, 4)
    assert len(optimizer.state) == 2


def test_a_step_on_meta_parameters_is_an_error():
    with pytest.raises(RuntimeError, match="on the meta device"):
        on_meta("AdamW")[1].step()


def test_orphans_are_never_stepped_in_silence():
    model, optimizer = fresh_run("AdamW", 0)
    model.load_state_dict(network().state_dict(), assign=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises((UserWarning, RuntimeError), match="model has replaced its parameter"):
            train(model, optimizer, range(1))


# Copies


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("pickled", [False, True], ids=["deepcopy", "pickle"])
def test_a_copy_goes_its_own_way(name, pickled):
    original = fresh_run(name, 2)
    twin = pickle.loads(pickle.dumps(original)) if pickled else copy.deepcopy(original)
    assert_same(train(*twin, range(2, 4)), fresh_run(name, 4))

    for group in twin[1].param_groups:
        group["lr"] = 1.0
    assert_same(train(*original, range(2, 4)), twin)


def test_a_copy_keeps_the_options_and_counts_and_compiles():
    model = network()
    optimizer = static_optim.SGD(
        model.parameters(), lr=1.0, max_grad_norm=0.01, skip_nonfinite=True
    )
    step = torch.compile(optimizer.step, fullgraph=True, backend="eager")
    backward(model)
    model[0].weight.grad[0, 0] = torch.nan
    step()
    optimizer.zero_grad()

    twin, its_optimizer = copy.deepcopy((model, optimizer))
    step = torch.compile(its_optimizer.step, fullgraph=True, backend="eager")
    train(twin, its_optimizer, range(1), step)
    weights = [nn.utils.parameters_to_vector(each.parameters()) for each in (model, twin)]
    assert torch.dist(*weights).item() == pytest.approx(0.01, rel=1e-3)
    assert (its_optimizer.skipped_steps, its_optimizer.global_step) == (1, 1)
    assert optimizer.global_step == 0


# Following a model that has been named


def assign(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)


def replace_one_weight(model):
    model[2].weight = nn.Parameter(model[2].weight.detach().clone())


def replace_one_layer(model):
    model[2] = copy.deepcopy(model[2])


@pytest.mark.parametrize("replace", [assign, replace_one_weight, replace_one_layer])
@pytest.mark.parametrize("when", ["before", "after", "after, by name"])
@pytest.mark.parametrize("compiles", [False, True])
def test_follow_takes_any_replacement(replace, when, compiles):
    model = network()
    params = model.named_parameters() if "name" in when else model.parameters()
    optimizer = static_optim.AdamW(params, lr=0.02)
    step = torch.compile(optimizer.step, backend="eager", fullgraph=True, disable=not compiles)
    if when == "before":
        optimizer.follow(model)
    train(model, optimizer, range(2), step)
    replace(model)
    if when != "before":
        optimizer.follow(model)
    assert_same(
        train(model, optimizer, range(2, 4), step), fresh_run("AdamW", 4), rtol=0, atol=1e-6
    )


def test_follow_gives_a_resized_parameter_new_state_and_says_so():
    model, optimizer = fresh_run("AdamW", 1)
    optimizer.follow(model)
    model[2].weight = nn.Parameter(torch.ones(7, 4))
    with pytest.warns(UserWarning, match=r"shape \(7, 4\), and new state"):
        train(model, optimizer, range(1))
    assert [int(optimizer.state[param]["step"]) for param in model.parameters()] == [2, 1]


def test_follow_refuses_a_model_that_it_cannot_match():
    model = network()
    optimizer = static_optim.AdamW([{"params": [param]} for param in model.parameters()])
    assign(model)
    with pytest.raises(ValueError, match="has none of the optimizer's parameters"):
        optimizer.follow(model)


@pytest.mark.parametrize("told", [False, True])
def test_a_replacement_is_found_though_the_old_parameters_keep_gradients(told, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    model, optimizer = fresh_run("AdamW", 0)
    if told:
        optimizer.follow(model)
    backward(model)
    optimizer.step()
    optimizer.step()
    model.to("meta").to_empty(device="cpu")
    if not told:  # the heap's places serve only a parameter that has changed its device
        model.to("meta")
    optimizer.paths()
    assert set(map(id, optimizer.state)) == set(map(id, model.parameters()))


def test_follow_keeps_a_parameter_that_has_only_been_renamed_and_takes_in_later_groups():
    model, optimizer = fresh_run("AdamW", 1)
    optimizer.follow(model)
    model.insert(0, nn.Linear(3, 3, bias=False))
    optimizer.add_param_group({"params": model[0].parameters()})
    train(model, optimizer, range(1))
    assign(model)
    train(model, optimizer, range(1))
    assert [int(optimizer.state[param]["step"]) for param in model.parameters()] == [2, 3, 3]


def test_follow_does_not_move_to_a_second_model():
    model, optimizer = fresh_run("AdamW", 0)
    optimizer.follow(model)
    with pytest.raises(ValueError, match="has none of the optimizer's parameters"):
        optimizer.follow(copy.deepcopy(model))


def test_follow_refuses_a_tie_that_is_undone():
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    model[1].weight = model[0].weight
    (optimizer := build("AdamW", model)).follow(model)
    model[1].weight = nn.Parameter(torch.ones(3, 3))
    with pytest.raises(RuntimeError, match="has become 2 separate ones"):
        train(model, optimizer, range(1))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("AdamW", lambda model: nn.utils.parametrizations.weight_norm(model[2]), "no longer has"),
        ("KFAC", replace_one_layer, r"Call attach\(model\) again"),
    ],
)
def test_follow_warns_of_what_it_cannot_follow(name, change, message):
    model, optimizer = fresh_run(name, 1)
    optimizer.follow(model)
    change(model)
    with pytest.warns(UserWarning, match=message):
        train(model, optimizer, range(1))


def test_follow_warns_if_it_may_have_come_too_late():
    model = network()
    optimizer = static_optim.AdamW([{"params": [param]} for param in model.parameters()])
    replace_one_weight(model)
    with pytest.warns(UserWarning, match="may have been replaced already"):
        optimizer.follow(model)
