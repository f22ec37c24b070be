"""The front is thin, reading it does nothing, and building it takes work in proportion."""

import gc
import sys
import weakref

import pytest
import torch
from torch import nn

import static_optim
from static_optim import SGD, AdamW
from static_optim.runtime.store import following
from static_optim_checks import exported_optimizers
from tests.support import parameters, set_gradients


def build(name, **options):
    model = nn.Sequential(nn.Linear(3, 3, bias=False))
    subject = model if name in ("Hadron", "Hybrid", "KFAC") else model.parameters()
    return exported_optimizers()[name](subject, **options)


def calls_in(work):
    """How many functions it calls, which unlike its time is the same at every run."""
    events, collects = [], gc.isenabled()
    gc.disable()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
        gc.enable() if collects else None
    return events.count("call") + events.count("c_call")


@pytest.mark.parametrize("name", exported_optimizers())
def test_an_optimizer_has_at_most_ten_private_names_more_than_torchs(name):
    added = set(dir(build(name))) - set(dir(torch.optim.SGD(parameters())))
    assert len([each for each in added if each.startswith("_") and not each.endswith("__")]) <= 10


@pytest.mark.parametrize("name", exported_optimizers())
def test_any_optimizer_is_freed_without_the_garbage_collector(name):
    gc.disable()
    try:
        optimizer = build(name)
        optimizer.preinitialize()
        engine = weakref.ref(optimizer._engine)
        del optimizer
        assert engine() is None
    finally:
        gc.enable()


def test_a_subclass_written_for_torch_may_use_ordinary_private_names():
    class Mine(SGD):
        def __init__(self, params):
            super().__init__(params, lr=1)
            self._step = self._start = self._clock = self._token = 0
            self._state, self._groups, self._update, self._plans = {}, [], None, None

    param = nn.Parameter(torch.ones(2))
    param.grad = torch.ones(2)
    Mine([param]).step()
    assert param.tolist() == [0, 0]


def test_the_counters_can_be_set():
    optimizer = AdamW(params := parameters())
    set_gradients(params, 0)
    optimizer.global_step = 5
    optimizer.skipped_steps += 2
    optimizer.step()
    assert (optimizer.global_step, optimizer.skipped_steps) == (6, 2)


def test_a_read_or_a_write_of_one_group_ignores_the_others(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")

    def cost(layers):
        model = nn.Sequential(*[nn.Linear(2, 2) for _ in range(layers)])
        optimizer = AdamW([{"params": [param]} for param in model.parameters()])
        return calls_in(lambda: optimizer.param_groups[0].update(lr=0.5))

    _, few, many = map(cost, (2, 2, 40))
    assert few == many


def test_a_write_to_the_callers_dict_shows_at_once():
    given = {"params": parameters()}
    (group,) = SGD([given], lr=1).param_groups
    given.update(lr=0.5, note="a")
    assert group["lr"] == dict(group)["lr"] == {**group}["lr"] == group.copy()["lr"] == 0.5
    assert "note" in group and list(group.items()) == list(given.items())


def test_a_step_in_a_distributed_job_does_not_look_at_each_module(monkeypatch):
    def cost(layers):
        model = nn.Sequential(*[nn.Linear(2, 2) for _ in range(layers)])
        optimizer = AdamW(model.parameters())
        set_gradients(list(model.parameters()), 0)
        optimizer.step(), optimizer.step()
        return calls_in(optimizer.step)

    alone = [cost(20), cost(60)]
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert cost(20) - alone[0] == cost(60) - alone[1]

    # The look at every module is one loop in C, which a count of calls would miss.
    model = nn.Linear(2, 2)
    optimizer = AdamW(model.parameters())
    set_gradients(list(model.parameters()), 0)
    optimizer.step(), optimizer.step()
    monkeypatch.setattr(following._Links, "all_hold", lambda links: pytest.fail("it looked"))
    optimizer.step()


def test_state_can_be_read_in_a_distributed_job_after_a_dict_is_appended(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    model = nn.Linear(2, 2)
    optimizer = AdamW([model.weight])
    optimizer.param_groups.append({**optimizer.defaults, "params": [model.bias]})
    assert optimizer.state[model.bias]["step"] == 0


@pytest.mark.parametrize("at_once", [False, True], ids=["added", "given"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("AdamW", {"cautious": True}),
        ("AdamW", {"packed": True}),
        pytest.param("AdamW", {"backend": "triton"}, id="triton"),
        ("AdamW", {"max_grad_norm": 1.0, "state_dtype": torch.int8}),
        ("Prodigy", {}),
        ("Hybrid", {}),
    ],
)
def test_building_and_adding_groups_is_linear(name, options, at_once):
    def cost(count):
        groups = [{"params": [param]} for param in parameters([(4,)] * count)]
        given, later = (groups, []) if at_once else (groups[:1], groups[1:])

        def work():
            optimizer = getattr(static_optim, name)(given, **options)
            for group in later:
                optimizer.add_param_group(group)

        return calls_in(work)

    _, few, more, most = map(cost, (20, 20, 40, 60))
    assert most - more <= 1.01 * (more - few)


def test_a_parameter_cannot_join_two_groups_but_can_move():
    first, second = parameters()
    optimizer = SGD([first, second])
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": [second]})
    optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()]})
    assert len(optimizer.param_groups) == 2


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("packed", [False, True])
def test_zeroed_gradients_lose_their_graph(packed):
    param = nn.Parameter(torch.ones(3))
    optimizer = SGD([param], lr=0.1, packed=packed)
    for _ in range(3):
        optimizer.zero_grad(set_to_none=False)
        (0.5 * (param * 1.0) ** 2).sum().backward(create_graph=True)
        (product,) = torch.autograd.grad(param.grad, param, torch.ones(3), retain_graph=True)
        assert product.tolist() == [1, 1, 1]
        optimizer.step()


def test_a_parameter_that_was_put_in_by_hand_cannot_join_a_second_group_either():
    first, second = parameters()
    optimizer = SGD([first])
    optimizer.param_groups[0]["params"].append(second)
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": [second]})
        optimizer.step()
