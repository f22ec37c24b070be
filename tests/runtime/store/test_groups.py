"""Whatever other code does to the groups and the state, the result is torch's."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import static_optim
from static_optim import SGD, AdamW
from static_optim.runtime.planning.cache import Plans
from static_optim_checks import exported_optimizers
from tests.support import (
    DEVICE,
    PATHS,
    assert_identical,
    compile_counted,
    on_path,
    parameters,
    set_gradients,
    through_a_file,
)

every_path = pytest.mark.parametrize("path", PATHS)


@pytest.fixture
def plans_made(monkeypatch):
    made, add = [], Plans.add
    monkeypatch.setattr(Plans, "add", lambda *arguments: made.append(0) or add(*arguments))
    return made


@every_path
@pytest.mark.parametrize("unit", ["group", "shard"])
def test_one_part_at_a_time_keeps_state_and_plans(path, unit, plans_made):
    """As DeepSpeed does. The two parts differ only in dtype, as a cast copy would."""

    def make():
        return [*parameters([(6,)]), nn.Parameter(2 * parameters([(6,)], torch.float16)[0].data)]

    ours, whole = make(), make()
    optimizer, step = on_path(path, AdamW, [{"params": [param]} for param in ours], lr=0.1)
    reference, groups = AdamW(whole, lr=0.1, backend="plain"), optimizer.param_groups
    for seed in range(4):
        set_gradients(ours, seed), set_gradients(whole, seed)
        reference.step()
        plans_made.clear()
        for group, param in zip(groups, ours, strict=True):
            optimizer.param_groups = [group if unit == "group" else groups[0]]
            optimizer.param_groups[0]["params"] = [param]
            step()
            optimizer.param_groups[0]["params"] = []
        assert seed < 2 or not plans_made
    torch.testing.assert_close(ours, whole)


def test_a_compiled_step_takes_new_state_tensors_and_foreign_keys_with_one_graph():
    params = parameters()
    optimizer = AdamW(params)
    step, counter = compile_counted(optimizer.step)
    for seed in range(3):
        set_gradients(params, seed)
        for param in params:
            optimizer.state[param]["exp_avg"] = torch.zeros_like(param)
            optimizer.state[param]["slow"] = torch.ones(seed)
        optimizer.defaults["calls"] = optimizer.param_groups[0]["calls"] = seed
        step()
        torch.testing.assert_close(optimizer.state[params[0]]["exp_avg"], 0.1 * params[0].grad)
    assert counter.frame_count == (1 if torch.__version__ >= "2.5" else 3)


def test_an_edit_of_the_lists_inside_compiled_code_is_refused_or_in_force():
    first, second = params = parameters()
    optimizer, before = SGD([{"params": [first]}, {"params": [second]}]), copy.deepcopy(params)
    set_gradients(params, 0)

    @torch.compile(backend="eager")
    def update():
        optimizer.param_groups.pop()
        optimizer.step()

    try:
        update()
    except AttributeError as error:
        assert "'tuple' object has no attribute 'pop'" in str(error)
        assert_identical(params, before)
    else:  # the newest Dynamo runs the function eagerly instead
        assert not torch.equal(first, before[0]) and torch.equal(second, before[1])


@every_path
@pytest.mark.parametrize("shared_by", ["constructor", "param_groups", "assignment"])
def test_all_who_hold_a_group_see_a_change(path, shared_by):
    (param,) = params = parameters([(3,)])
    given, start = [{"params": params}], param.detach().clone()
    first, first_step = on_path(path, SGD, given, lr=1.0)
    source = {"constructor": given, "param_groups": first.param_groups}.get(shared_by, params)
    second, second_step = on_path(path, SGD, source, lr=1.0)
    if shared_by == "assignment":
        second.param_groups = first.param_groups
    param.grad, expected = torch.ones_like(param), 0
    holders = given[0], first.param_groups[0], second.param_groups[0]
    for group, lr, maximize in zip(holders, (2.0, 4.0, 8.0), (False, True, False), strict=True):
        group.update(lr=lr, maximize=maximize)
        first_step(), second_step()
        expected += 2 * lr * (1 if maximize else -1)
        assert [holder["lr"] for holder in holders] == [lr] * 3
    torch.testing.assert_close(param.detach(), start + expected)


def test_a_table_of_state_that_the_caller_supplies_stays_in_use():
    (param,) = params = parameters([(3,)])
    optimizer, table = AdamW(params), {}
    optimizer.state = table
    set_gradients(params, 0)
    for expected in (1, 2, 1):
        optimizer.step()
        assert table[param]["step"] == expected
        if expected == 2:
            table.clear()


@pytest.mark.parametrize("path", ["eager", "triton"])
def test_state_that_is_replaced_is_freed_at_once(path):
    params = parameters()
    optimizer, step = on_path(path, AdamW, params)
    set_gradients(params, 0)
    step()
    old = [weakref.ref(optimizer.state[param]["exp_avg"]) for param in params]
    optimizer.state[params[0]]["exp_avg"] = torch.zeros_like(params[0])
    del optimizer.state[params[1]]
    assert [reference() for reference in old] == [None, None]


def test_other_codes_keys_are_saved_and_loaded():
    def build():
        params = parameters()
        params[1].requires_grad_(False)
        return params, AdamW(params)

    params, source = build()
    source.state["test"] = 1
    source.param_groups[0]["calls"] = 3
    for param in params:
        source.state[param]["slow"] = {"weights": [param.detach() + 1]}
    twins, target = build()
    target.load_state_dict(through_a_file(source.state_dict()))
    assert (target.state["test"], target.param_groups[0]["calls"]) == (1, 3)
    assert_identical(target.state[twins[0]]["slow"], source.state[params[0]]["slow"])
    assert target.state[twins[1]].keys() == {"slow"}


def test_other_codes_keys_load_from_torchs_checkpoint():
    params = parameters()
    theirs, ours = torch.optim.Adam(params), static_optim.Adam(params)
    set_gradients(params, 0)
    theirs.step()
    theirs.state[params[0]]["slow"] = torch.ones(2, device=DEVICE)
    ours.load_state_dict(theirs.state_dict())
    assert ours.state[params[0]]["slow"].tolist() == [1, 1]


def test_saving_without_a_trained_parameter_warns():
    params = parameters()
    optimizer = AdamW(params)
    set_gradients(params, 0)
    optimizer.step()
    optimizer.param_groups[0]["params"].pop()
    with pytest.warns(UserWarning, match="is in no group"):
        assert optimizer.state_dict()["state"].keys() == {0}


@every_path
@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "ASGD"])
@pytest.mark.parametrize("late", ["lazy", "resized"])
def test_a_shape_that_settles_late(path, name, late):
    if not hasattr(torch.optim, name):
        pytest.skip(f"this torch has no {name}")

    def run(build):
        torch.manual_seed(0)
        layer = (
            nn.LazyLinear(2, device=DEVICE) if late == "lazy" else nn.Linear(1, 2, device=DEVICE)
        )
        optimizer, step = build(layer.parameters())
        optimizer.load_state_dict(optimizer.state_dict())
        if late == "resized":
            layer.weight.data = torch.ones(2, 3, device=DEVICE)
        for _ in range(2):
            optimizer.zero_grad()
            layer(torch.randn(4, 3, device=DEVICE)).square().sum().backward()
            step()
        return list(layer.parameters())

    def theirs(params):
        return (optimizer := getattr(torch.optim, name)(params)), optimizer.step

    ours = run(lambda params: on_path(path, getattr(static_optim, name), params))
    torch.testing.assert_close(ours, run(theirs))


@pytest.mark.parametrize("name", ["Hybrid", "KFAC", "Hadron"])
def test_those_that_read_the_model_refuse_a_lazy_one(name):
    with pytest.raises(ValueError, match="is lazy and has no shape yet"):
        exported_optimizers()[name](nn.Sequential(nn.LazyLinear(2), nn.Linear(2, 2)))


def test_adding_a_group_plans_nothing(plans_made):
    first, *others = parameters([(2,)] * 20)
    optimizer = AdamW([first])
    for param in others:
        optimizer.add_param_group({"params": [param]})
    assert not plans_made and len(optimizer.state) == 20


@pytest.mark.parametrize("in_a_model", [True, False])
def test_many_optimizers_share_one_walk_of_the_heap(monkeypatch, in_a_model):
    walks, get_objects = [], gc.get_objects
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(gc, "get_objects", lambda: walks.append(0) or get_objects())
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(10)))
    for param in model.parameters() if in_a_model else parameters([(7, 13)] * 20):
        AdamW([param])
    assert len(walks) == 1
