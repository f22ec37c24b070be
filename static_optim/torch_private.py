"""Everything that rests on private names of torch. tests/test_torch_private.py pins each one."""

import ctypes
import functools
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

Function = TypeVar("Function", bound=Callable[..., Any])

_owners: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()
_TAKES_LISTS = torch.__version__ >= "2.5"  # of increment_version


class TorchProtocols(torch.optim.Optimizer):
    """What torch's schedulers, GradScaler and hooks ask of an optimizer through private names."""

    # A compiled step cannot set this mark, and without it schedulers warn about the call order.
    _opt_called = True

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler then passes `grad_scale` and `found_inf` as tensors, and does not wait.

        Lightning takes the same mark to mean that gradients cannot be unscaled first, and refuses
        to clip them. Ours can be, so it is told no.
        """
        asking_package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        return "lightning" not in asking_package

    def _patch_step_function(self) -> None:
        """Keep torch from wrapping `step`, which runs its own hooks."""

    def _has_step_hooks(self) -> bool:
        return bool(
            len(self._optimizer_step_pre_hooks)
            or len(self._optimizer_step_post_hooks)
            or len(_global_optimizer_pre_hooks)
            or len(_global_optimizer_post_hooks)
        )

    def _load_hooks(self) -> tuple[Iterable[Callable[..., Any]], Iterable[Callable[..., Any]]]:
        return (
            self._optimizer_load_state_dict_pre_hooks.values(),
            self._optimizer_load_state_dict_post_hooks.values(),
        )


def unwrapped_by_schedulers(step: Function) -> Function:
    """A scheduler leaves a `step` with this mark alone. Dynamo refuses its wrapper."""
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    return step


def private_copy(function: Function, caller: Callable[..., Any]) -> Function:
    """`function` with a code object of its own, for `torch.compile(caller)` to compile instead.

    Dynamo files graphs under code objects and allows eight for each, so the ninth optimizer of a
    process would otherwise fail to compile.
    """
    from torch._dynamo.eval_frame import skip_code

    skip_code(caller.__code__)
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_serial_numbers)}")
    return cast(Function, types.FunctionType(code, function.__globals__))


def register(owner: Any) -> str:
    """A constant by which traced code can name `owner` to code that is not traced."""
    _keep_dynamo_out_of_our_groups()
    token = f"optimizer {next(_serial_numbers)}"
    _owners[token] = owner
    return token


def owner_of(token: str) -> Any:
    return _owners[token]


def call_while_tracing(token: str, method: str, *constants: Any) -> Any:
    """Run a method of the real object once, when Dynamo reaches this call, and record nothing."""
    return getattr(_owners[token], method)(*constants) or True


# What torch.compiler.assume_constant_result does, without importing Dynamo.
call_while_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]


def never_traced(function: Function) -> Function:
    return cast(Function, torch._disable_dynamo(function))


@functools.cache
def _keep_dynamo_out_of_our_groups() -> None:
    """Exempt our optimizers, and no others, from one of Dynamo's special cases.

    On any read of `param_groups` it edits the groups as if they were exactly dicts, and guards on
    every float in them.
    """
    from torch._dynamo.variables.optimizer import OptimizerVariable

    edit_groups = getattr(OptimizerVariable, "_set_capturable", None)
    if edit_groups is None:  # a later torch without it must still be able to train
        return

    def edit_foreign_groups(variable: Any, tx: Any) -> None:
        if not isinstance(variable.value, TorchProtocols):
            edit_groups(variable, tx)

    OptimizerVariable._set_capturable = edit_foreign_groups  # type: ignore[method-assign,assignment]


def mark_static(tensor: Tensor) -> None:
    """Promise Dynamo a fixed shape and address, which CUDA graphs need of a mutated input."""
    torch._dynamo.mark_static_address(tensor, guard=True)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def is_intercepted() -> bool:
    """Whether a tracer other than Dynamo is recording operators, and would miss a raw kernel."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch.jit.is_tracing()


def layout_check(templates: Sequence[Tensor]) -> Callable[..., bool]:
    """A fast test that its arguments have the templates' types, devices, shapes and strides."""
    return torch._C._dynamo.guards.TensorGuards(
        *templates, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check


def address_check(tensors: list[Tensor]) -> Callable[[], bool]:
    """A fast test that `tensors` still lie where they do now."""
    addresses = [tensor.data_ptr() for tensor in tensors]
    in_bulk = getattr(torch._C, "_tensors_data_ptrs_at_indices_equal", None)  # CUDA builds only
    if in_bulk is None:
        return lambda: list(map(Tensor.data_ptr, tensors)) == addresses
    return functools.partial(in_bulk, tensors, addresses, list(range(len(tensors))))


def implementation_offset() -> int:
    """Where in a tensor's Python object the address of its `c10::TensorImpl` lies."""
    tensor = torch.empty(0, device="cpu")
    fields = ctypes.string_at(id(tensor), Tensor.__basicsize__)
    return fields.index(bytes(ctypes.c_void_p(tensor._cdata)))


def increment_versions(tensors: list[Tensor]) -> None:
    if _TAKES_LISTS:
        torch.autograd.graph.increment_version(tensors)
    else:
        for tensor in tensors:
            torch.autograd.graph.increment_version(tensor)


def own_parameters(module: object) -> dict[str, Any]:
    """The table in which a module holds its parameters, or an empty one if it is no module."""
    return getattr(module, "_parameters", {})
