"""What the interpreter cannot show."""

import pytest
import torch
from torch import nn

from static_optim import ASGD, SGD, AdamW, Lamb, Muon, Sinkhorn, SophiaG
from tests.support import assert_identical, parameters, set_gradients, snapshot, through_a_file

pytestmark = pytest.mark.gpu
SHAPES = [(300, 520), (300, 520), (64, 33)]
EVERY_KIND = pytest.mark.parametrize("algorithm", [AdamW, ASGD, Lamb, Muon, Sinkhorn])


def keep_the_gpu_busy():
    """An event that stays pending for about a second."""
    torch.cuda._sleep(2_000_000_000)
    return torch.cuda.current_stream().record_event()


def test_kernels_are_chosen_where_they_can_run():
    matrix, double = parameters([(4, 4)])[0], parameters([(4,)], torch.float64)[0]
    params = [
        matrix,
        double,
        nn.Parameter(matrix.detach().clone()[:, ::2]),
        nn.Parameter(torch.ones(2)),
    ]
    optimizer = SGD(params, lr=1, max_grad_norm=100)
    assert [path.backend for path in optimizer.paths()] == ["triton", "plain", "plain", "plain"]
    expected = [param.detach() - 1 for param in params]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    torch.testing.assert_close([param.detach() for param in params], expected)


@EVERY_KIND
def test_nothing_waits_for_the_gpu(algorithm):
    params = parameters(SHAPES)
    optimizer, scaler = algorithm(params, max_grad_norm=1), torch.amp.GradScaler()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler.scale(torch.ones((), device="cuda"))
    spare = [[torch.randn_like(param) for param in params] for _ in range(4)]
    for index, grads in enumerate(spare):
        busy = keep_the_gpu_busy() if index == 3 else None
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    assert not busy.query()


@EVERY_KIND
def test_the_same_inputs_give_the_same_bits(algorithm):
    runs = []
    for _ in range(3):
        params = parameters([(5000, 1000), *SHAPES])
        optimizer = algorithm(params, max_grad_norm=1)
        for seed in range(2):
            set_gradients(params, seed)
            optimizer.step()
        runs.append(snapshot(optimizer))
    assert_identical(runs[:2], runs[1:])


@pytest.mark.parametrize("warm", [False, True])
@EVERY_KIND
def test_graph_replays_follow_a_schedule_and_a_checkpoint(algorithm, warm):
    runs = []
    for captured in (False, True):
        params = parameters(SHAPES)
        optimizer = algorithm(params, max_grad_norm=1, skip_nonfinite=True)
        set_gradients(params, 0)
        if warm:
            optimizer.step()
        grads = [param.grad.clone() for param in params]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        step = optimizer.step
        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
            step = graph.replay
        for index in range(6):
            optimizer.param_groups[0]["lr"] = 0.01 * index
            optimizer.param_groups[0]["weight_decay"] = 0.1 * index * (algorithm is not Sinkhorn)
            grads[0].mul_(-0.5)
            (optimizer.step if index == 4 else step)()
            if index == 1:
                saved = through_a_file(optimizer.state_dict())
            if index == 3:
                optimizer.load_state_dict(saved)
        runs.append(snapshot(optimizer))
    assert_identical(*runs)


@pytest.mark.parametrize("small_tensors", [0, 20])
def test_a_compiled_step_with_cuda_graphs_follows_a_schedule(small_tensors):
    runs = []
    for compiled in (False, True):
        params = parameters([(5, 8), (7, 3), *[(4,)] * small_tensors])
        optimizer = AdamW(params)
        step = torch.compile(
            optimizer.step, mode="reduce-overhead", fullgraph=True, disable=not compiled
        )
        for seed in range(5):
            optimizer.param_groups[0]["lr"] = 0.01 * seed
            set_gradients(params, seed)
            step()
        runs.append(snapshot(optimizer))
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize("under_lightning", [False, True])
def test_a_scheduled_hessian_update_waits_for_backward_and_is_waited_for(under_lightning):
    (param,) = params = parameters([(2048, 2048)])
    optimizer = SophiaG(params, bs=1, betas=(0.9, 0.5))
    param.grad = torch.zeros_like(param)
    optimizer.update_hessian()  # compiles the kernel
    keep_the_gpu_busy()
    param.grad.fill_(2)
    caller = optimizer
    if under_lightning:
        caller = pytest.importorskip("lightning.pytorch.core.optimizer").LightningOptimizer(
            optimizer
        )
    caller.schedule_hessian_update()
    optimizer.zero_grad()
    torch.full_like(param, torch.nan)  # would take the gradient's memory, had it been freed
    assert (optimizer.state[param]["hessian"] == 2).all()


def test_a_tensor_of_more_than_two_billion_elements():
    param = nn.Parameter(torch.ones(2**23 + 1, 256, dtype=torch.bfloat16, device="cuda"))
    param.grad = torch.ones_like(param)
    optimizer = Lamb(
        [param], lr=0.25, betas=(0, 0), state_dtype=torch.bfloat16, skip_nonfinite=True
    )
    param.data[-1] = 4096
    optimizer.step()
    ratio = (1 + 256 * (4096**2 - 1) / param.numel()) ** 0.5
    assert float(optimizer.grad_norm) == pytest.approx(param.numel() ** 0.5, rel=1e-5)
    assert float(optimizer.state[param]["trust_ratio"]) == pytest.approx(ratio, rel=1e-5)
    places = [0, 2**31 - 1, 2**31, -1]
    weights = (
        param.detach().view(-1)[places].float()
        + optimizer.state[param]["residual"].view(-1)[places]
    )
    expected = [start - 0.25 * ratio for start in (1, 1, 4096, 4096)]
    assert weights.tolist() == pytest.approx(expected, abs=2e-3)


def test_state_follows_a_model_to_the_gpu_and_back():
    layer = nn.Linear(3, 3)
    optimizer = AdamW(layer.parameters())
    for device, backend in (("cpu", "plain"), ("cuda", "triton"), ("cpu", "plain")):
        layer.to(device)(torch.ones(3, device=device)).sum().backward()
        optimizer.step()
        assert optimizer.paths()[0].backend == backend
        assert optimizer.state[layer.bias]["exp_avg"].device.type == device
    assert optimizer.state[layer.bias]["step"] == optimizer.global_step == 3
