"""One graph under torch.compile(fullgraph=True), whatever the schedule."""

import copy
from functools import partial

import pytest
import torch
import torch.utils.flop_counter
from torch.optim import lr_scheduler as schedulers

from static_optim import SGD, AdamW, Lamb, Sinkhorn
from static_optim.authoring import State
from static_optim.backends import gathering
from tests.rules.examples import with_rule
from tests.support import (
    compile_counted,
    on_path,
    parameters,
    relative_error,
    runner_names,
    set_gradients,
    snapshot,
)


class ByHand:
    def __init__(self, optimizer):
        self.group, self.values = optimizer.param_groups[0], iter([0, 1e-8, 1, 0.5, 0, 0.1])

    def step(self):
        self.group["lr"] = self.group["weight_decay"] = next(self.values)


def warm_up_then_decay(optimizer):
    parts = [schedulers.LinearLR(optimizer, 0.1, total_iters=2), schedulers.StepLR(optimizer, 1)]
    return schedulers.SequentialLR(optimizer, parts, milestones=[2])


SCHEDULES = {
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=7),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, step_size_up=2),
    "sequential": warm_up_then_decay,
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3),
    "from zero": lambda o: schedulers.LambdaLR(o, lambda step: step / 3),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=0),
    "by hand": ByHand,
}


def train(optimizer, step, schedule):
    params, scheduler = optimizer.param_groups[0]["params"], SCHEDULES[schedule](optimizer)
    for seed in range(6):
        set_gradients(params, seed)
        step()
        scheduler.step(*[1.0] * (schedule == "plateau"))
        if seed == 2:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            if schedule == "by hand":  # torch has made new groups
                scheduler.group = optimizer.param_groups[0]
    return params


def by_torch(schedule):
    reference = torch.optim.AdamW(parameters(), lr=0.1)
    return train(reference, reference.step, schedule)


@pytest.mark.parametrize(
    ("schedule", "backend"), [*((name, "eager") for name in SCHEDULES), ("one cycle", "inductor")]
)
def test_a_fresh_step_compiles_once_and_follows_the_schedule(schedule, backend):
    optimizer = AdamW(parameters(), lr=0.1)
    step, counter = compile_counted(optimizer.step, backend)
    torch.testing.assert_close(train(optimizer, step, schedule), by_torch(schedule))
    assert counter.frame_count == 1


def test_inductor_takes_a_rule_with_sums_scalar_state_and_a_skipped_step():
    runs = []
    for path in ("eager", "inductor"):
        params = parameters()
        optimizer, step = on_path(path, Lamb, params, max_grad_norm=1, skip_nonfinite=True)
        optimizer.state[params[1]]["step"].fill_(7)
        for seed, scale in enumerate([1, torch.inf, 1]):
            set_gradients(params, seed, scale)
            step()
        runs.append(snapshot(optimizer))
    torch.testing.assert_close(*runs)


def rows_normalised(param, grad, state, hp):
    grad = grad.flip(0)  # which no pack can take
    update = grad * (grad.square().sum(-1, keepdim=True).sqrt() + 1e-8).reciprocal()
    return param - hp["lr"] * update, {"mean": 0.9 * state["mean"] + grad}


@pytest.mark.parametrize(
    ("algorithm", "dtype", "state_dtype"),
    [
        (partial(Sinkhorn, steps=1), torch.float32, None),
        (partial(Sinkhorn, steps=1), torch.bfloat16, torch.int8),
        (with_rule(rows_normalised, mean=State(holds="moment")), torch.bfloat16, None),
    ],
)
def test_inductor_writes_what_comes_of_a_loop_over_rows(algorithm, dtype, state_dtype):
    options = dict(lr=1.0, max_grad_norm=1, skip_nonfinite=True, state_dtype=state_dtype)
    changes = []
    for path in ("eager", "inductor"):
        params = parameters([(65, 48)], dtype)
        start, (_, step) = params[0].detach().clone(), on_path(path, algorithm, params, **options)
        for seed, scale in enumerate([1, torch.inf, 1, 1]):
            set_gradients(params, seed, scale)
            step()
        changes.append(params[0].detach().float() - start)
    assert relative_error(*changes) < (1e-5 if dtype == torch.float32 else 5e-3)


def test_under_inductor_a_users_average_of_the_old_weights_never_sees_the_new():
    def train(wrap):
        params = [torch.nn.Parameter(torch.full((8,), 1.0 + index)) for index in range(20)]
        optimizer, average = SGD(params, lr=0.1), torch.zeros(8)
        set_gradients(params, 0)

        def step():
            average.lerp_(params[0].detach(), 0.5)
            optimizer.step()

        wrap(step)()
        return average, params

    torch.testing.assert_close(train(torch.compile(fullgraph=True)), train(lambda step: step))


def test_inductor_reads_tensors_before_it_zeroes_them_together():
    @torch.compile(fullgraph=True)
    def hand_over(total, sums):
        total.add_(sums[0])
        gathering.zero(sums)

    total, sums = torch.zeros(8), [torch.ones(8) for _ in range(5)]
    hand_over(total, sums)
    assert total.eq(1).all() and not torch.stack(sums).any()


def test_a_users_function_compiles_once_and_may_read_the_groups():
    optimizer = AdamW([{"params": parameters(), "name": "all"}, {"params": []}], lr=0.1)

    def update():
        optimizer.step()
        optimizer.zero_grad()
        return [(group.get("name"), group["lr"] * 1) for group in optimizer.param_groups]

    compiled, counter = compile_counted(update)

    def step():
        seen = [(name, float(lr)) for name, lr in compiled()]
        assert seen == [(g.get("name"), g["lr"]) for g in optimizer.param_groups]
        assert all(param.grad is None for param in optimizer.param_groups[0]["params"])

    torch.testing.assert_close(train(optimizer, step, "one cycle"), by_torch("one cycle"))
    assert counter.frame_count == 1


def test_writing_a_group_in_compiled_code_is_not_lost():
    params = parameters()
    optimizer, starts = SGD(params, lr=0), copy.deepcopy(params)
    set_gradients(params, 0)

    @torch.compile(backend="eager")
    def update():
        optimizer.param_groups[0]["lr"] = 2.0
        optimizer.step()

    update()
    assert optimizer.param_groups[0]["lr"] == 2
    torch.testing.assert_close(params[0], starts[0] - 2 * params[0].grad)


def test_hooks_and_an_overriding_step_compile():
    class Clamped(SGD):
        def step(self, closure=None):
            super().step(closure)
            with torch.no_grad():
                self.param_groups[0]["params"][0].clamp_(min=0)

    params, calls = parameters(), torch.zeros(())
    optimizer = Clamped(params)
    optimizer.register_step_post_hook(lambda *_: calls.add_(1))
    step, counter = compile_counted(optimizer.step)
    for seed in range(2):
        set_gradients(params, seed)
        step()
    assert (counter.frame_count, calls, params[0].min()) == (1, 2, 0)


def test_many_optimizers_and_shapes_each_get_a_static_graph():
    settings, graphs = torch._dynamo.config.get_config_copy(), []

    def record(graph, inputs):
        graphs.append([value for value in inputs if not isinstance(value, torch.Tensor)])
        return graph

    for size in range(2, 14):
        params = parameters([(size, n) for n in range(2, 22 if size == 2 else 3)])
        set_gradients(params, 0)
        torch.compile(SGD(params, momentum=0.9).step, backend=record, fullgraph=True)()
    assert graphs == [[]] * 12  # a dynamic size would be an input
    assert torch._dynamo.config.get_config_copy() == settings


def test_a_traced_step_holds_torch_operators_even_with_kernels_forced():
    params, graphs = parameters(), []
    optimizer = Lamb(params, backend="triton")
    set_gradients(params, 0)
    torch.compile(optimizer.step, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)()
    assert "sqrt" in graphs[0].code and "triton" not in graphs[0].code

    with torch.utils.flop_counter.FlopCounterMode(display=False):  # any dispatch mode will do
        assert runner_names(optimizer) == {"PlainRunner"}


def test_a_compiled_step_refuses_a_bad_setting():
    params = parameters()
    optimizer = SGD(params)
    step, _ = compile_counted(optimizer.step)
    set_gradients(params, 0)
    step()
    optimizer.param_groups[0]["lr"] = float("nan")
    with pytest.raises(Exception, match="lr must be"):
        step()
    assert optimizer.global_step == 1


@pytest.mark.parametrize("packed", [False, True])
def test_a_parameter_that_is_passed_as_an_argument_is_the_one_that_is_used(packed):
    params = parameters([(3,)] * 2)
    optimizer = SGD(params, lr=1, packed=packed)

    def update(param):
        optimizer.step()
        return param.detach() * 1

    step = compile_counted(update)[0]
    set_gradients(params, 0)
    for param in params:
        torch.testing.assert_close(step(param), param.detach())
