"""What the core's tests share. Everything runs on the GPU if there is one."""

import copy
import io

import torch
from torch._dynamo.testing import CompileCounterWithBackend

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PATHS = ["eager", "compiled", "triton"]
MATRICES_ONLY = ("Muon", "NorMuon", "Sinkhorn")


def random_tensors(shapes, seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]


def parameters(shapes=((5, 8), (7, 3)), dtype=torch.float32):
    return [torch.nn.Parameter(tensor) for tensor in random_tensors(shapes, 1000, dtype)]


def set_gradients(params, seed, scale=1.0):
    for param, grad in zip(params, random_tensors([p.shape for p in params], seed), strict=True):
        param.grad = (scale * grad).to(param)


def compile_counted(function, backend="aot_eager"):
    """The compiled function, and a counter whose `frame_count` is the number of graphs."""
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True), counter


def on_path(path, algorithm, params, **settings):
    """An optimizer, and the function that steps it on that path."""
    optimizer = algorithm(params, backend="triton" if path == "triton" else "plain", **settings)
    if path in ("compiled", "inductor"):
        backend = "inductor" if path == "inductor" else "aot_eager"
        return optimizer, compile_counted(optimizer.step, backend)[0]
    return optimizer, optimizer.step


def runner_names(optimizer):
    schedules = optimizer._engine.prepare()[0].schedules()
    return {type(runner).__name__ for schedule in schedules for runner in schedule.runners}


def snapshot(optimizer):
    """A copy of the weights, the state and the step count."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    tensors = [{"weight": p.detach(), **optimizer.state.get(p, {})} for p in params]
    return copy.deepcopy([*tensors, {"global_step": optimizer.global_step}])


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def relative_error(actual, expected):
    actual, expected = (torch.as_tensor(x).detach().double().cpu() for x in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)
