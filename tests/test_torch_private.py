"""Fails when a release of torch changes a private name that static_optim relies on."""

import ctypes
import inspect
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from static_optim import SGD, torch_private
from tests.support import compile_counted, parameters, set_gradients


def test_layout_check_sees_dtype_shape_strides_and_absence():
    check = torch_private.layout_check([torch.ones(2, 3)])
    assert check(torch.zeros(2, 3))
    others = torch.ones(2, 3).double(), torch.ones(3, 3), torch.ones(3, 2).t(), None
    assert not any(map(check, [*others, torch.ones(2, 3).to_sparse()]))


def test_address_check_sees_swapped_data():
    tensors = [torch.ones(2), torch.ones(0), torch.ones(2)]
    check, old = torch_private.address_check(tensors), tensors[2].data
    assert check()
    tensors[2].data = old.clone()
    assert not check()


def test_interception_is_seen():
    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    with Mode():
        assert torch_private.is_intercepted()
    assert not torch_private.is_intercepted()


def test_a_modules_own_parameters():
    layer = nn.Linear(1, 1)
    assert torch_private.own_parameters(layer)["bias"] is layer.bias


def test_a_scheduler_neither_wraps_the_step_nor_warns():
    optimizer = SGD(parameters())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.optim.lr_scheduler.StepLR(optimizer, 1).step()
    assert "step" not in vars(optimizer)


def test_global_hooks_load_hooks_and_the_profiler_are_served():
    params, calls = parameters(), []
    set_gradients(params, 0)
    optimizer = SGD(params)
    with register_optimizer_step_pre_hook(lambda *_: calls.append("step")):
        optimizer.step()
    optimizer.register_load_state_dict_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_load_state_dict_post_hook(lambda *_: calls.append("after"))
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["step", "before", "after"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in {event.name for event in profile.events()}


def test_dynamo_still_compiles_torchs_own_optimizers():
    params = parameters()
    SGD(params)
    set_gradients(params, 0)
    expected = params[0].detach() - params[0].grad
    torch.compile(torch.optim.SGD(params, lr=1).step, backend="eager")()
    torch.testing.assert_close(params[0].detach(), expected)


def test_the_users_of_a_storage_are_counted():
    tensor = torch.ones(4)
    assert torch_private.tensors_on_storage(tensor) == 1
    view = tensor[:2]
    assert torch_private.tensors_on_storage(view) == 2


def test_a_modules_own_children():
    model = nn.Sequential(nn.ReLU())
    assert torch_private.own_modules(model)["0"] is model[0]


def test_a_checkpoint_names_no_wrappers():
    model = nn.Sequential(torch.compile(nn.Linear(1, 1)))
    assert torch_private.checkpoint_name(model, "0._orig_mod.bias") == "0.bias"


def test_versions_rise_with_writes_and_on_request():
    tensor = torch.ones(2)
    before = torch_private.version(tensor)
    tensor[:1].zero_()
    torch_private.increment_versions([tensor])
    assert torch_private.version(tensor) == before + 2


def test_tensors_are_joined_and_split_again():
    tensors = [torch.ones(2, 3), torch.zeros(4)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        flat = torch_private.concatenated(tensors)
        torch.testing.assert_close(list(torch_private.split_like(flat, tensors)), tensors)


def test_a_dispatch_mode_sees_operators_and_which_of_them_write():
    tensor, writes = torch.ones(2), []

    def handle(operator, args, kwargs):
        writes.append(torch_private.writes_in_place(operator))
        return operator(*args, **kwargs)

    with torch_private.dispatch_mode(handle):
        tensor.add(1).add_(1)
    assert writes == [False, True]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch has no such setting")
def test_the_setting_for_float16_sums_is_seen():
    assert not torch_private.allows_fp16_accumulation()
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    is_seen = torch_private.allows_fp16_accumulation()
    torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert is_seen


def test_the_profiler_is_seen():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert torch_private.is_profiling()
    assert not torch_private.is_profiling()


def test_the_address_of_a_tensors_implementation_is_found():
    tensor = torch.ones(1)
    field = ctypes.c_void_p.from_address(id(tensor) + torch_private.implementation_offset())
    assert field.value == tensor._cdata


def test_hooks_are_found():
    optimizer = SGD(parameters())
    assert not torch_private.has_step_hooks(optimizer)
    optimizer.register_step_post_hook(print)
    optimizer.register_state_dict_pre_hook(min), optimizer.register_state_dict_post_hook(max)
    (
        optimizer.register_load_state_dict_pre_hook(any),
        optimizer.register_load_state_dict_post_hook(all),
    )
    found = *torch_private.save_hooks(optimizer), *torch_private.load_hooks(optimizer)
    assert torch_private.has_step_hooks(optimizer)
    assert list(map(list, found)) == [[min], [max], [any], [all]]


class Host:
    def __init__(self):
        self.token, self.calls, self.inputs = torch_private.register(self), [], []
        self.moves, self.objections = [True], [True]

    @torch_private.while_tracing
    def look(self, word):
        self.calls.append(word)
        torch_private.review_inputs(self.token, self.review)
        return torch_private.are_any_traced([self.watched])

    def review(self, inputs):
        self.inputs = inputs
        return self.objections and self.objections.pop()

    @torch_private.before_each_run
    def prepare(self):
        self.calls.append("prepare")
        if self.moves and self.moves.pop():
            torch_private.note_move()


@pytest.mark.parametrize("is_watched", [False, True])
def test_traced_code_calls_the_host_and_is_traced_again_on_request(is_watched):
    host, tensor = Host(), torch.ones(2)
    host.watched = tensor if is_watched else torch.ones(2)

    def function(given):
        given.grad = None
        host.prepare()
        return given + (1 if host.look("once") else 0)

    compiled, counter = compile_counted(function, "eager")
    assert compiled(tensor).tolist() == [1 + is_watched] * 2
    assert host.calls.count("once") == 2 and any(each is tensor for each in host.inputs)
    host.calls.clear()
    compiled(tensor)
    assert set(host.calls) == {"prepare"} and counter.frame_count == 1


def test_each_private_copy_has_its_own_graphs():
    def add(tensor, amount):
        return torch.add(tensor, len(amount))

    def caller():
        pass

    for count in range(10):
        own = torch.compile(
            torch_private.private_copy(add, caller), backend="eager", fullgraph=True
        )
        assert own(torch.zeros(()), "x" * count) == count


def test_a_function_can_be_kept_from_dynamo():
    hidden = torch_private.never_traced(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: (x + 1, hidden()), backend="eager")(torch.ones(1))[1] is False


def test_the_names_that_only_buy_speed_are_all_there():
    tensor = torch.ones(2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        torch_private.warn_once.cache_clear()
        torch_private.keep_dynamo_out_of_our_groups.cache_clear()
        torch_private.keep_dynamo_out_of_our_groups()
        torch_private.mark_static(tensor), torch_private.mark_static_unguarded(tensor)
    assert tensor._dynamo_static_input_type in ("guarded", "unguarded")
    assert torch_private.can_write_lists("zero_") == (torch.__version__ >= "2.5")


def test_every_name_of_the_module_is_used_here():
    """The two that only mark our class and its `step` show in the test of schedulers."""
    functions = vars(torch_private).items()
    own = [
        n
        for n, x in functions
        if inspect.isroutine(x) | inspect.isclass(x) and x.__module__ == torch_private.__name__
    ]
    source = Path(__file__).read_text()
    untested = {n for n in own if not n.startswith("_") and f"torch_private.{n}" not in source}
    assert untested == {"TorchProtocols", "unwrapped_by_schedulers"}
