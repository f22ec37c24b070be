"""`packed=True`, and the packs of small tensors' state that need no asking."""

import copy

import pytest
import torch
from torch import nn

from static_optim import SGD, AdamW, Lamb, Muon
from static_optim.program.packs import whole_of
from static_optim_checks import exported_optimizers
from tests.rules.examples import EveryPrimitive
from tests.support import (
    DEVICE,
    assert_identical,
    compile_counted,
    parameters,
    random_tensors,
    set_gradients,
    snapshot,
    through_a_file,
)

RAGGED = [(), (1,), (3, 5), (9,), (40, 33), (2, 3, 4)] * 3
MATRICES = [(4, 6), (5, 3)] * 16


def storages(tensors):
    return {whole_of(tensor).data_ptr() for tensor in tensors}


def stepping(optimizer, path):
    torch.compiler.reset()  # all these functions share their code, and so a limit of eight graphs

    def update():
        optimizer.step()
        optimizer.zero_grad()

    if path in ("eager", "triton"):
        return update, None
    return compile_counted(update, path)


def backend_of(path):
    return "triton" if path == "triton" else "auto"


@pytest.mark.filterwarnings("ignore:SophiaG has no")
@pytest.mark.parametrize("name", exported_optimizers())
def test_every_optimizer_trains_as_it_does_unpacked(name):
    runs = []
    for options in (dict(packed=False), dict(packed=True)):
        torch.manual_seed(0)
        layers = [nn.Linear(*sizes, bias=False) for sizes in [(5, 5), (5, 5), (5, 7), (7, 3)]]
        model = nn.Sequential(*layers).to(DEVICE)
        subject = model if name in ("Hadron", "Hybrid", "KFAC") else model.parameters()
        optimizer = exported_optimizers()[name](subject, lr=0.01, max_grad_norm=0.1, **options)
        for seed in range(3):
            model(*random_tensors([(8, 5)], seed)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        runs.append(list(model.parameters()))
    assert len(storages(model.parameters())) < len(layers)
    torch.testing.assert_close(*runs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "shapes", "dtype", "path"),
    [
        (Lamb, RAGGED, torch.float32, "eager"),
        (Lamb, RAGGED, torch.float32, "inductor"),
        (AdamW, RAGGED, torch.bfloat16, "eager"),
        (Muon, MATRICES, torch.float64, "eager"),
        (EveryPrimitive, MATRICES[::2], torch.float64, "aot_eager"),
    ],
)
def test_packs_give_the_plain_results_through_a_skipped_step(
    algorithm, shapes, dtype, path, packed
):
    runs = []
    for options in (dict(backend="plain"), dict(packed=packed)):
        params = parameters(shapes, dtype)
        optimizer = algorithm(params, max_grad_norm=5.0, skip_nonfinite=True, **options)
        optimizer.state[params[2]]["step"].fill_(7)
        step, counter = stepping(optimizer, path if runs else "eager")
        for seed, scale in enumerate([1, torch.inf, 1]):
            set_gradients(params, seed, scale)
            step()
        runs.append(snapshot(optimizer))
    assert counter is None or counter.frame_count == 1
    if counter or packed or DEVICE == "cpu":
        assert len(storages(optimizer.state[param]["step"] for param in params)) <= 2
    if dtype == torch.bfloat16:  # a last bit may move between the weight and its residual
        runs = [[held["weight"].float() + held["residual"] for held in run[:-1]] for run in runs]
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize("path", ["eager", "aot_eager"])
@pytest.mark.parametrize(("algorithm", "shapes"), [(Lamb, RAGGED), (EveryPrimitive, MATRICES[::2])])
def test_unasked_packs_leave_out_a_parameter_that_has_no_gradient(algorithm, shapes, path):
    runs = []
    for backend in ("plain", "auto"):
        params = parameters(shapes, torch.float64)
        optimizer = algorithm(params, backend=backend, max_grad_norm=5.0)
        step, _ = stepping(optimizer, path if runs else "eager")
        for seed in range(2):
            set_gradients(params, seed)
            params[0].grad = params[4].grad = None
            step()
        runs.append(snapshot(optimizer))
    assert (DEVICE, path) == ("cuda", "eager") or len(
        storages(s["step"] for s in optimizer.state.values())
    ) <= 2
    torch.testing.assert_close(*runs)


def test_state_that_is_a_view_of_the_callers_buffer_stays_one():
    params = parameters([(4,)] * 20)
    optimizer, buffer = AdamW(params), torch.zeros(8, device=DEVICE)
    optimizer.state[params[0]]["exp_avg"] = buffer[:4]
    set_gradients(params, 0)
    optimizer.step()
    torch.testing.assert_close(buffer[:4], 0.1 * params[0].grad)


def operators_of(algorithm, shapes, **options):
    graphs, params = [], parameters(shapes)
    set_gradients(params, 0)
    optimizer = algorithm(params, **options)
    torch.compile(optimizer.step, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)()
    return [str(node.target) if "call" in node.op else node.op for node in graphs[0].graph.nodes]


@pytest.mark.parametrize("algorithm", [AdamW, Lamb, Muon])
def test_a_packed_graph_has_the_same_size_for_5_tensors_and_100(algorithm):
    def shapes(count):
        ragged = [(3 + index, 7) for index in range(count)]
        return ([(4, 6), (6, 5)] * count)[:count] if algorithm is Muon else ragged

    few, many = (operators_of(algorithm, shapes(n), packed=True, max_grad_norm=1) for n in (5, 100))
    assert len(few) == len(many)


def test_unpacked_only_inputs_follow_the_number_of_small_tensors():
    few, many = (operators_of(Lamb, [(3, 8), (32,)] * n) for n in (10, 30))
    assert len(many) - len(few) == 2 * 40  # a weight and a gradient for each


@pytest.mark.parametrize("packed", [False, True])
def test_equal_matrices_share_their_products(packed):
    def products(count):
        return sum(
            "matmul" in name or "bmm" in name
            for name in operators_of(Muon, [(4, 6)] * count, packed=packed)
        )

    assert products(4) == products(12) == products(16) == 15


def replace_data(tensor):
    tensor.data = tensor.data * 2


EDITS = {
    "gradient": lambda o, p: setattr(p[1], "grad", p[1].grad * 2),
    "gradient's data": lambda o, p: replace_data(p[1].grad),
    "transposed gradient": lambda o, p: setattr(p[1].grad, "data", p[1].grad.data.t()),
    "swapped gradients": lambda o, p: [
        setattr(x, "grad", g) for x, g in zip(p, [p[1].grad, p[0].grad], strict=False)
    ],
    "weight's data": lambda o, p: replace_data(p[1]),
    "transposed weight": lambda o, p: setattr(p[1], "data", p[1].data.t()),
    "state": lambda o, p: o.state[p[1]].update(exp_avg=torch.ones_like(p[1])),
    "state's data": lambda o, p: replace_data(o.state[p[1]]["exp_avg"]),
    "order": lambda o, p: o.param_groups[0]["params"].reverse(),
    "removal": lambda o, p: o.param_groups[0]["params"].pop(),
    "cast": lambda o, p: nn.ParameterList(p).bfloat16().float(),
}


@pytest.mark.parametrize("path", ["eager", "triton", "aot_eager"])
@pytest.mark.parametrize("edit", EDITS)
def test_a_view_that_was_replaced_is_adopted(edit, path):
    runs = []
    for options in (dict(backend="plain"), dict(packed=True, backend=backend_of(path))):
        params = parameters([(4, 4)] * 3)
        optimizer = AdamW(params, lr=0.1, **options)
        step, _ = stepping(optimizer, path if runs else "eager")
        for seed in range(5):
            optimizer.zero_grad()
            params[-1].grad = params[-1].grad if edit != "removal" or seed < 4 else None
            torch.autograd.backward(params, random_tensors([(4, 4)] * 3, seed))
            if seed == 3:
                EDITS[edit](optimizer, params)
            step()
        runs.append([param.detach() for param in params])
    torch.testing.assert_close(*runs, rtol=1e-5, atol=1e-5)
    kept = optimizer.param_groups[0]["params"]
    assert len(storages(kept)) == len(storages(param.grad for param in kept)) == 1


def test_weights_that_are_swapped_out_and_back_are_not_overwritten():
    params = parameters()
    optimizer, backup = SGD(params, packed=True), params[0].data
    expected = backup.clone()
    params[0].data = torch.zeros_like(backup)
    optimizer.zero_grad()
    optimizer.step()
    assert_identical(backup, expected)


def test_a_gradient_that_compiled_code_replaces_is_the_one_that_counts():
    params = parameters()
    optimizer, starts = SGD(params, lr=1, packed=True), copy.deepcopy(params)

    def update():
        params[0].grad = torch.ones_like(params[0])
        optimizer.step()
        optimizer.zero_grad()

    step, counter = compile_counted(update)
    for _ in range(3):
        params[1].grad.fill_(2)
        step()
    torch.testing.assert_close(params, [starts[0] - 3, starts[1] - 6])
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_sees_the_step_through_the_views(backend):
    params = parameters()
    optimizer = SGD(params, lr=1, momentum=0.5, packed=True)

    buffer = optimizer.state[params[1]]["momentum_buffer"]

    def update():
        optimizer.step()
        with torch.no_grad():
            return params[1] * 1, buffer * 1

    step, expected = compile_counted(update, backend)[0], params[1].detach() - 2
    params[1].grad.fill_(2)
    torch.testing.assert_close(step(), (expected, torch.full_like(expected, 2)))


def test_no_gradient_counts_as_zeros_but_a_frozen_parameter_rests():
    params = parameters([(4, 4)] * 3)
    optimizer, starts = AdamW(params, lr=1, weight_decay=0.5, packed=True), copy.deepcopy(params)
    params[0].grad = None
    params[1].requires_grad_(False)
    optimizer.step()
    assert_identical(params[:2], [starts[0] / 2, starts[1]])
    assert params[1].grad is None
    params[1].requires_grad_(True)
    optimizer.step()
    assert_identical(params[1], starts[1] / 2)


@pytest.mark.parametrize("path", ["eager", "triton"])
def test_autograd_notices_a_step_between_forward_and_backward(path):
    params = parameters()
    step, _ = stepping(SGD(params, packed=True, backend=backend_of(path)), path)
    for _ in range(4):
        loss = params[0].square().sum()
        step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("algorithm", [Lamb, Muon])
@pytest.mark.parametrize("touched", [False, True])
def test_channels_last_weights_keep_their_layout(algorithm, touched):
    runs = []
    for packed in (False, True):
        tensors = random_tensors([(3, 5, 2, 3)] * 2, 0, torch.float64)
        params = [nn.Parameter(x.to(memory_format=torch.channels_last)) for x in tensors]
        optimizer = algorithm(params, packed=packed)

        def update(optimizer=optimizer, params=params):
            if touched:
                params[0].grad.mul_(2)
            optimizer.step()

        set_gradients(params, 0)
        (compile_counted(update)[0] if packed else update)()
        runs.append(snapshot(optimizer))
    assert params[1].is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize("first", [False, True])
def test_a_checkpoint_moves_between_packed_and_unpacked(first):
    def train(optimizer, params, seeds):
        for seed in seeds:
            set_gradients(params, seed)
            optimizer.step()

    params = parameters(RAGGED[:6])
    optimizer = Lamb(params, packed=first)
    train(optimizer, params, range(2))
    weights, saved = through_a_file((nn.ParameterList(params).state_dict(), optimizer.state_dict()))
    twin = copy.deepcopy(optimizer)
    train(optimizer, params, range(2, 4))

    others = parameters(RAGGED[:6])
    resumed = Lamb(others, packed=not first)
    nn.ParameterList(others).load_state_dict(weights)
    resumed.load_state_dict(saved)
    for each in (resumed, twin):
        train(each, each.param_groups[0]["params"], range(2, 4))
        torch.testing.assert_close(snapshot(each), snapshot(optimizer))


def test_weights_that_share_memory_are_refused_before_they_are_parted():
    (first,) = parameters([(4,)])
    second = nn.Parameter(first.data)
    with pytest.raises(ValueError, match="shares its memory"):
        SGD([first, second], packed=True)
    assert first.data_ptr() == second.data_ptr()
