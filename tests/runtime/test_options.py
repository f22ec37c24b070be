"""An option takes effect wherever it is written, or is refused."""

import copy
import dataclasses
import inspect
import math

import pytest
import torch
from torch import nn

import static_optim
from static_optim import SGD, AdamW, Hybrid
from static_optim.schedules import Linear
from static_optim_checks import exported_optimizers
from tests.support import (
    DEVICE,
    PATHS,
    compile_counted,
    on_path,
    parameters,
    set_gradients,
    through_a_file,
)

OPTIONS = dict(max_grad_norm=0.5, skip_nonfinite=True, state_dtype=torch.bfloat16, specialize=True)


def zeros(count=1):
    params = [nn.Parameter(torch.zeros(4, device=DEVICE)) for _ in range(count)]
    for param in params:
        param.grad = torch.full_like(param, 10.0)
    return params


def length_of(step, params):
    before = torch.cat(params).detach()
    step()
    return torch.dist(torch.cat(params), before).item()


def test_the_clip_may_come_from_the_groups():
    params = zeros(2)
    optimizer = SGD([{"params": [p], "max_grad_norm": 0.1} for p in params], lr=1)
    assert length_of(optimizer.step, params) == pytest.approx(0.1)
    optimizer.add_param_group({"params": (params := params + zeros())[2:]})
    assert length_of(optimizer.step, params) == pytest.approx(0.1)


@pytest.mark.parametrize("path", PATHS)
def test_the_clip_changes_during_a_run_with_one_graph(path):
    params = zeros(2)
    optimizer, step = on_path(path, SGD, [{"params": [p]} for p in params], lr=1, max_grad_norm=1)
    step, counter = compile_counted(optimizer.step) if path == "compiled" else (step, None)
    for limit in (1, 0.25, math.inf, 3.0):
        plan = optimizer._engine.plans.current
        for group in optimizer.param_groups:
            group["max_grad_norm"] = limit
        assert length_of(step, params) == pytest.approx(min(limit, 800**0.5), rel=1e-5)
        assert optimizer.grad_norm.item() == pytest.approx(800**0.5)
    assert optimizer._engine.plans.current is plan
    assert counter is None or counter.frame_count == 1
    optimizer.add_param_group({"params": zeros()})
    assert optimizer.param_groups[2]["max_grad_norm"] == 3


@pytest.mark.gpu
def test_a_replayed_step_follows_the_clip():
    optimizer, graph = SGD(params := zeros(), lr=1, max_grad_norm=1), torch.cuda.CUDAGraph()
    optimizer.step()
    with torch.cuda.graph(graph):
        optimizer.step()
    optimizer.param_groups[0]["max_grad_norm"] = 0.25
    assert length_of(graph.replay, params) == pytest.approx(0.25)


def test_the_clip_may_be_a_tensor_or_a_curve():
    limit, params = torch.tensor(2.0), zeros()
    by_tensor = SGD(params, lr=1, max_grad_norm=limit)
    by_curve = SGD(params, lr=1, max_grad_norm=Linear(2.0, 1.0, 1))
    for expected in (2, 1):
        for optimizer in (by_tensor, by_curve):
            assert length_of(optimizer.step, params) == pytest.approx(expected)
        limit.fill_(1)


def test_measuring_alone_leaves_finite_gradients_alone():
    first, second = params = zeros(2)
    first.grad[0] = math.inf
    (optimizer := SGD(params, lr=1, max_grad_norm=math.inf)).step()
    assert second.tolist() == [-10] * 4 and optimizer.grad_norm == math.inf


def test_a_norm_that_is_not_measured_is_nan():
    optimizer = SGD(zeros())
    for limit, expected in [(None, math.nan), (math.inf, 20), (None, math.nan)]:
        optimizer.param_groups[0]["max_grad_norm"] = limit
        optimizer.step()
        assert optimizer.grad_norm.item() == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("built_with", [None, 1.0])
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("max_grad_norm", 0.1, "max_grad_norm concerns all groups together"),
        ("max_grad_norm", -1, "max_grad_norm must be"),
        ("skip_nonfinite", True, "skip_nonfinite concerns all groups together"),
        ("packed", True, "packed concerns all groups together"),
        ("state_dtype", "int8", "state_dtype must be"),
        ("compensate", "false", "compensate must be True or False"),
        ("differentiable", True, "not supported"),
    ],
)
def test_what_one_group_cannot_have_is_refused_wherever_it_is_written(
    key, value, message, built_with
):
    first, second = params = zeros(2)
    with pytest.raises(ValueError, match=message):
        SGD([{"params": [first]}, {"params": [second], key: value}], max_grad_norm=built_with)
    optimizer = SGD([first], max_grad_norm=built_with)
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [second], key: value})
    optimizer.add_param_group({"params": [second]})
    optimizer.step()
    before, optimizer.param_groups[1][key] = copy.deepcopy(params), value
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    torch.testing.assert_close(params, before, rtol=0, atol=0)


def test_what_shapes_the_optimizer_cannot_change_later():
    optimizer = SGD(zeros())
    with pytest.raises(ValueError, match="packed cannot change"):
        optimizer.options = dataclasses.replace(optimizer.options, packed=True)
    optimizer.param_groups[0]["specialize"] = True
    with pytest.raises(ValueError, match="specialize cannot change"):
        optimizer.step()


def test_new_options_may_be_assigned():
    optimizer = SGD(params := zeros(), lr=1)
    optimizer.options = dataclasses.replace(optimizer.options, max_grad_norm=0.5)
    assert length_of(optimizer.step, params) == pytest.approx(0.5)


def test_a_keyword_that_the_groups_contradict_is_refused():
    with pytest.raises(ValueError, match=r"max_grad_norm is 2, but the groups have 1"):
        SGD([{"params": zeros(), "max_grad_norm": 1}], max_grad_norm=2)


def test_an_algorithms_own_setting_may_have_an_options_name():
    class Own(SGD):
        def __init__(self, params):
            settings = SGD([{"params": []}], lr=1).defaults | {"max_grad_norm": 0.1, "backend": "x"}
            static_optim.Optimizer.__init__(self, params, settings)

    optimizer = Own(params := zeros())
    optimizer.load_state_dict(optimizer.state_dict())
    assert length_of(optimizer.step, params) == 20
    assert optimizer.state_dict()["param_groups"][0]["backend"] == "x"


@pytest.mark.filterwarnings("ignore:.*no model")
@pytest.mark.parametrize("name", exported_optimizers())
def test_options_survive_a_rebuild_from_the_groups_or_the_defaults(name):
    factory, model = exported_optimizers()[name], nn.Linear(4, 4, bias=False)
    optimizer = factory(model if name == "Hybrid" else model.parameters(), **OPTIONS)
    defaults = {k: v for k, v in optimizer.defaults.items() if (name, k) != ("Hybrid", "momentum")}
    for rebuilt in (
        factory(optimizer.param_groups),
        factory([{**group} for group in optimizer.param_groups]),
        factory(model if name == "Hybrid" else model.parameters(), **defaults),
    ):
        assert OPTIONS.items() <= rebuilt.param_groups[0].items()
        assert (rebuilt.options.max_grad_norm, rebuilt.options.specialize) == (0.5, True)


@pytest.mark.parametrize("path", PATHS)
def test_each_group_has_its_own_storage(path):
    dtypes, params = (torch.float32, torch.int8, torch.bfloat16), parameters([(4, 32)] * 3)
    groups = [
        {"params": [p], "state_dtype": dtype} for p, dtype in zip(params, dtypes, strict=True)
    ]
    del groups[1]["state_dtype"]
    optimizer, step = on_path(path, AdamW, groups, state_dtype=torch.int8)
    twins = copy.deepcopy(params)
    alone = [
        AdamW([p], state_dtype=dtype, backend="plain")
        for p, dtype in zip(twins, dtypes, strict=True)
    ]
    for seed in range(2):
        set_gradients(params, seed), set_gradients(twins, seed)
        for each in (step, *(each.step for each in alone)):
            each()
    torch.testing.assert_close(params, twins, rtol=0, atol=2e-5)
    moments = [s.get("exp_avg", s.get("exp_avg_codes")) for s in map(optimizer.state.get, params)]
    assert tuple(moment.dtype for moment in moments) == dtypes


def test_storage_that_changes_during_a_run_keeps_the_values():
    optimizer = AdamW(params := zeros(), state_dtype=torch.int8)
    optimizer.step()
    optimizer.param_groups[0]["state_dtype"] = None
    optimizer.step()
    assert optimizer.state[params[0]]["exp_avg"].tolist() == pytest.approx([1.9] * 4, rel=0.02)


@pytest.mark.parametrize("attaches", [False, True])
@pytest.mark.parametrize("matrices", ["muon", "adamw"])
def test_each_of_hybrids_roles_has_its_own_storage(matrices, attaches):
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.LayerNorm(8))
    optimizer = Hybrid(
        model.parameters() if attaches else model,
        embeddings={"adamw": {"state_dtype": None}},
        matrices=matrices,
        others={"adamw": {"state_dtype": torch.bfloat16, "eps": 1e-6}},
        state_dtype=torch.int8,
    )
    optimizer.attach(model)
    for each in (optimizer, copy.deepcopy(optimizer)):
        by_name = {
            n: each.state[p]
            for g in each.param_groups
            for n, p in zip(g["param_names"], g["params"], strict=True)
        }
        assert by_name["0.weight"]["exp_avg"].dtype == torch.float32
        assert any(key.endswith("_codes") for key in by_name["1.weight"])
        assert by_name["1.bias"]["exp_avg"].dtype == torch.bfloat16


@pytest.mark.parametrize("value", ["false", 2, [True]])
@pytest.mark.parametrize("name", exported_optimizers())
def test_every_flag_is_checked_for_its_type(name, value):
    factory, model = exported_optimizers()[name], nn.Linear(4, 4, bias=False)
    takes = inspect.signature(factory).parameters
    flags = [key for key in takes if isinstance(takes[key].default, bool)]
    for flag in (*flags, "maximize", "cautious", "packed", "skip_nonfinite", "compensate"):
        with pytest.raises(ValueError, match=f"{flag} (must be True or False|needs a momentum)"):
            factory(model if name == "Hybrid" else model.parameters(), **{flag: value})


@pytest.mark.parametrize("source", ["the caller's dicts", "param_groups"])
def test_a_second_optimizer_on_the_same_groups_has_its_own_options(source):
    given = [{"params": (params := zeros())}]
    first = SGD(given, lr=1, max_grad_norm=0.5, state_dtype=torch.int8)
    explicit = dict(max_grad_norm=None, state_dtype=None) if source == "param_groups" else {}
    second = SGD(first.param_groups if explicit else given, **explicit)
    assert [length_of(each.step, params) for each in (first, second)] == pytest.approx([0.5, 20])
    assert second.param_groups[0].get("state_dtype") is None and "max_grad_norm" not in given[0]


def test_a_shallow_copy_leaves_a_groups_storage_alone():
    first, second = zeros(2)
    optimizer = AdamW([first], state_dtype=torch.int8)
    optimizer.defaults["state_dtype"] = torch.bfloat16
    optimizer.add_param_group({"params": [second]})
    copy.copy(optimizer).step()
    assert optimizer.state[second]["exp_avg"].dtype == torch.bfloat16


def test_a_common_option_in_the_defaults_alone_is_refused():
    optimizer = SGD(params := zeros(), lr=1)
    optimizer.step()
    optimizer.defaults["max_grad_norm"] = 0.5
    with pytest.raises(ValueError, match="write it to every group"):
        optimizer.step()
    optimizer.param_groups[0]["max_grad_norm"] = 0.5
    assert length_of(optimizer.step, params) == pytest.approx(0.5)


@pytest.mark.parametrize("limit", [0.25, torch.tensor(0.25), None], ids=repr)
@pytest.mark.parametrize("by_attribute", [False, True])
def test_a_clip_that_was_changed_is_saved(limit, by_attribute):
    source, target = (SGD(zeros(), max_grad_norm=1.0) for _ in range(2))
    if by_attribute:
        source.options = dataclasses.replace(source.options, max_grad_norm=limit)
    else:
        source.param_groups[0]["max_grad_norm"] = limit
    target.load_state_dict(through_a_file(source.state_dict()))
    assert target.options.max_grad_norm == limit


def test_a_bad_clip_does_not_stand_in_the_way_of_saving():
    optimizer = SGD(zeros())
    optimizer.param_groups[0]["max_grad_norm"] = -1
    assert optimizer.state_dict()["state"].keys() == {0}


def test_options_that_an_earlier_releases_pickle_ignored_are_dropped():
    state = copy.deepcopy(SGD(zeros(), lr=1).__getstate__())
    del state["_groups_have_options"]
    state["param_groups"][0] |= {"max_grad_norm": -1, "backend": "nccl"}
    optimizer = SGD.__new__(SGD)
    with pytest.warns(UserWarning, match="had no effect, and is dropped"):
        optimizer.__setstate__(state)
    assert optimizer.paths() and optimizer.options.max_grad_norm is None
