"""Packing must not show: not in what is saved, nor in memory that the caller has a hold on."""

import copy
import multiprocessing
import pickle

import pytest
import torch
from torch import nn

from static_optim import SGD, Adagrad, AdamW, Lamb
from static_optim.program.packs import is_packed
from tests.support import DEVICE, assert_identical, compile_counted, parameters, set_gradients

SMALL = [(256,)] * 40
on_the_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="only a CPU's memory can be shared")


def stepper(optimizer):
    """A GPU packs unasked only for a compiler."""
    return optimizer.step if DEVICE == "cpu" else compile_counted(optimizer.step, "eager")[0]


@pytest.mark.parametrize("compiles", [False, True])
def test_safetensors_and_accelerate_save_every_packed_weight(compiles, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    accelerate = pytest.importorskip("accelerate.utils")
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3)).to(DEVICE)
    optimizer = AdamW(model.parameters(), packed=True)

    def update():
        optimizer.step()
        return model[0].weight.detach() * 1

    model(torch.ones(4, device=DEVICE)).sum().backward()
    assert_identical((compile_counted(update)[0] if compiles else update)(), model[0].weight.data)
    state = {
        f"{i}.{k}": v for i, s in optimizer.state_dict()["state"].items() for k, v in s.items()
    }
    assert all(map(is_packed, model.parameters()))
    for tensors in (model.state_dict(), state):
        files.save_file(accelerate.clean_state_dict_for_safetensors(dict(tensors)), tmp_path / "f")
        assert_identical(files.load_file(tmp_path / "f", DEVICE), dict(tensors))
    files.save_model(model, tmp_path / "f")


@pytest.mark.parametrize("packed", [False, True])
def test_a_pickle_holds_each_tensor_once(packed):
    def sizes(**options):
        optimizer = AdamW(params := parameters(SMALL), **options)
        set_gradients(params, 0)
        (optimizer.step if "backend" in options else stepper(optimizer))()
        parts = optimizer, optimizer.state_dict(), optimizer.state[params[0]]["exp_avg"], params[0]
        return is_packed(parts[2]), [len(pickle.dumps(part)) for part in parts]

    (is_in_a_pack, ours), (_, plain) = sizes(packed=packed), sizes(backend="plain")
    assert is_in_a_pack and ours == pytest.approx(plain, rel=0.05, abs=200)


def supply(state):
    state["exp_avg"] = tensor = torch.zeros_like(state["exp_avg"])
    return tensor


HOLDS = {
    "supplied": supply,
    "viewed": lambda state: state["exp_avg"].view(-1),
    "shared": lambda state: state["exp_avg"].share_memory_(),
    "numpy": lambda state: torch.from_numpy(state["exp_avg"].numpy()),
}


@pytest.mark.parametrize("hold", HOLDS if DEVICE == "cpu" else ["supplied", "viewed"])
def test_state_that_the_caller_has_a_hold_on_stays_where_it_is(hold):
    optimizer = AdamW(params := parameters(SMALL))
    address = (held := HOLDS[hold](optimizer.state[params[0]])).data_ptr()
    set_gradients(params, 0)
    stepper(optimizer)()
    assert held.data_ptr() == optimizer.state[params[0]]["exp_avg"].data_ptr() == address
    torch.testing.assert_close(held, 0.1 * params[0].grad)
    assert is_packed(optimizer.state[params[1]]["exp_avg"])


def test_a_state_dict_follows_its_tensors_into_a_pack():
    optimizer = AdamW(params := parameters(SMALL), backend="plain")
    set_gradients(params, 0)
    optimizer.step()
    saved = optimizer.state_dict()
    compile_counted(optimizer.step, "eager")[0]()
    assert is_packed(live := optimizer.state[params[0]]["exp_avg"])
    assert saved["state"][0]["step"] == 2 and saved["state"][0]["exp_avg"].is_set_to(live)


@pytest.mark.parametrize("algorithm", [AdamW, Lamb])
def test_eager_steps_a_copy_and_a_load_leave_state_free_to_be_packed(algorithm):
    optimizer = algorithm(params := parameters([(2**15,)] * 16))
    set_gradients(params, 0)
    optimizer.step()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.step()
    for each in (optimizer, copy.deepcopy(optimizer)):
        set_gradients(each.param_groups[0]["params"], 0)
        compile_counted(each.step, "eager")[0]()
        assert all(is_packed(state["exp_avg"]) for state in each.state.values())


@pytest.mark.parametrize(
    ("count", "key", "packed"),
    [(4, "step", False), (16, "exp_avg", False), (3, "step", True), (3, "exp_avg", True)],
)
def test_compiled_code_may_read_and_write_packed_state_beside_the_step(count, key, packed):
    def run(compiles, **options):
        optimizer = AdamW(params := parameters([(3,)] * count), **options)
        set_gradients(params, 0)
        read, written = (optimizer.state[param][key] for param in params[1:3])

        def update():
            written.mul_(2)
            optimizer.step()
            return read * 1

        step, counter = compile_counted(update) if compiles else (update, None)
        results = [step() for _ in range(3)]
        assert counter is None or counter.frame_count == 1
        return results, params

    torch.compiler.reset()
    torch.testing.assert_close(run(True, packed=packed), run(False, backend="plain"))


@on_the_cpu
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_workers_share_adagrads_sums():
    params = [nn.Parameter(torch.ones(4).share_memory_()) for _ in range(20)]
    optimizer = Adagrad(params)
    optimizer.share_memory()
    for param in params:
        param.grad = torch.ones(4)
    for _ in range(2):
        (worker := multiprocessing.get_context("fork").Process(target=optimizer.step)).start()
        worker.join()
    assert optimizer.state[params[0]]["sum"].tolist() == [2] * 4 and params[0][0] < 0.99


def frozen_alias():
    (weight,) = parameters([(4,)])
    return [weight, nn.Parameter(weight.data, requires_grad=False)], None


def in_a_buffer():
    buffer = torch.zeros(8, device=DEVICE)
    return [nn.Parameter(buffer[:4]), nn.Parameter(buffer[4:])], buffer


def in_shared_memory():
    return [nn.Parameter(torch.ones(4).share_memory_())], None


@pytest.mark.parametrize("make", [frozen_alias, in_a_buffer, in_shared_memory])
def test_packing_that_would_part_a_weight_from_its_memory_is_refused(make):
    params, _buffer = make()
    address = params[0].data_ptr()
    with pytest.raises(ValueError, match="packed=True would"):
        SGD(params, packed=True)
    assert params[0].data_ptr() == address


def test_packing_that_would_part_state_from_the_callers_buffer_is_refused():
    optimizer, buffer = (
        AdamW(params := parameters([(4,)]), packed=True),
        torch.zeros(8, device=DEVICE),
    )
    optimizer.state[params[0]]["exp_avg"] = buffer[:4]
    with pytest.raises(ValueError, match="would move the state of parameter 0"):
        optimizer.step()


def test_two_packed_optimizers_cannot_share_a_weight_in_one_graph():
    params = parameters()
    first, second = SGD(params, packed=True), SGD(params[:1], packed=True)
    with pytest.raises(Exception, match="packed=True take a weight from each other"):
        compile_counted(lambda: (first.step(), second.step()), "eager")[0]()
