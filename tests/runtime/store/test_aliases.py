"""A state dict that its caller keeps is as usable as torch's."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch

from static_optim import AdamW
from tests.fixtures import checkpoints
from tests.support import PATHS, assert_identical, on_path, parameters, set_gradients


@pytest.fixture(params=["one process", "distributed"])
def job(request, monkeypatch):
    """In a distributed job, state is not made until it is needed."""
    if request.param == "distributed":
        monkeypatch.setenv("LOCAL_RANK", "0")
    return request.param


def trained(path="eager", steps=2, **settings):
    params = parameters()
    optimizer, step = on_path(path, AdamW, params, **settings)
    for seed in range(steps):
        set_gradients(params, seed)
        step()
    return optimizer, step


@pytest.mark.filterwarnings("ignore:.*plain SGD")
@pytest.mark.parametrize("name", checkpoints.NAMES)
def test_one_taken_before_training_resets_any_optimizer(name, job):
    model, optimizer = checkpoints.build(name)
    initial, weights = optimizer.state_dict(), copy.deepcopy(model.state_dict())
    runs = []
    for _ in range(3):
        for batch in checkpoints.load(name)["batches"]:
            checkpoints.step(model, optimizer, batch)
        runs.append((checkpoints.weights(model, optimizer), optimizer.global_step.clone()))
        model.load_state_dict(weights)
        optimizer.load_state_dict(initial)
    assert_identical(runs[1:], runs[:2])


@pytest.mark.parametrize("path", PATHS)
def test_one_taken_before_training_stays_as_it_was(path, job):
    optimizer, step = trained(path, steps=0)
    initial = optimizer.state_dict()
    expected = copy.deepcopy(initial)
    set_gradients(optimizer.param_groups[0]["params"], 0)
    step()
    assert_identical(dict(initial["state"]), expected["state"])
    assert initial["param_groups"][0]["global_step"] == 0


def test_loading_another_leaves_it_alone():
    optimizer, _ = trained(lr=torch.tensor(0.5))
    kept = optimizer.state_dict()
    expected = copy.deepcopy(kept)
    optimizer.load_state_dict(trained(steps=3)[0].state_dict())
    assert_identical(kept["state"], expected["state"])
    assert (kept["param_groups"][0]["lr"], kept["param_groups"][0]["global_step"]) == (0.5, 2)


def test_filling_it_in_place_and_loading_it_takes_no_more_memory(job):
    """As torch.distributed.checkpoint does."""
    saved, (optimizer, step) = trained()[0].state_dict(), trained(steps=0)
    template = optimizer.state_dict()
    for key, held in template["state"].items():
        for name, tensor in held.items():
            tensor.copy_(saved["state"][key][name])
    optimizer.load_state_dict(template)
    set_gradients(params := optimizer.param_groups[0]["params"], 0)
    step()
    live = optimizer.state[params[0]]
    assert live["step"] == 3
    assert live["exp_avg"].data_ptr() == template["state"][0]["exp_avg"].data_ptr()


def test_one_whose_state_was_not_made_yet_pickles_as_plain_dicts(job):
    saved = pickle.loads(pickle.dumps(trained(steps=0)[0].state_dict()))
    assert type(saved["state"]) is (OrderedDict if job == "distributed" else dict)
    assert saved["state"][0].keys() == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize("through_data", [False, True])
def test_saving_moves_nothing(through_data):
    optimizer, _ = trained()
    for held in optimizer.state.values():  # a cast stands in for an offload where there is no GPU
        offloaded = held["exp_avg"].to("cpu", torch.float64)
        if through_data:
            held["exp_avg"].data = offloaded
        else:
            held["exp_avg"] = offloaded
    saved = optimizer.state_dict()
    for held in (*saved["state"].values(), *optimizer.state.values()):
        assert (held["exp_avg"].device.type, held["exp_avg"].dtype) == ("cpu", torch.float64)
