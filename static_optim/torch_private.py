"""Everything that rests on private names of torch. tests/test_torch_private.py pins each one.

Where a name only buys speed, a torch that lacks it costs that speed and one warning.
"""

import ctypes
import functools
import importlib
import itertools
import operator
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

_owners: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()
_moves = threading.local()
_MOST_RESTARTS = 6  # for one optimizer in one trace
_TAKES_LISTS = torch.__version__ >= "2.5"  # of increment_version, and of an operator of ours

_BASE: Any = importlib.import_module("torch.optim.optimizer")
# If this torch keeps them elsewhere, its own wrapper runs around every step.
_SEES_GLOBAL_HOOKS = all(hasattr(_BASE, f"_global_optimizer_{x}_hooks") for x in ("pre", "post"))


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _optional(otherwise: Callable[..., Any], cost: str) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def attempt(*args: Any) -> Any:
            try:
                return function(*args)
            except (AttributeError, ImportError, TypeError):
                warn_once(
                    f"torch {torch.__version__} has changed a private name that static_optim's "
                    f"{function.__name__} uses. Results are the same, but {cost}."
                )
                return otherwise(*args)

        return cast(Function, attempt)

    return decorate


class TorchProtocols(torch.optim.Optimizer):
    """What torch's schedulers and hooks ask of an optimizer through private names."""

    # A compiled step cannot set this mark, and without it schedulers warn about the call order.
    _opt_called = True

    def _patch_step_function(self) -> None:
        """Keep torch from wrapping `step`, which runs its own hooks."""


Hooks = Iterable[Callable[..., Any]]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(
        len(optimizer._optimizer_step_pre_hooks)
        or len(optimizer._optimizer_step_post_hooks)
        or not _SEES_GLOBAL_HOOKS
        or len(_BASE._global_optimizer_pre_hooks)
        or len(_BASE._global_optimizer_post_hooks)
    )


def save_hooks(optimizer: torch.optim.Optimizer) -> tuple[Hooks, Hooks]:
    """Those to run before `state_dict`, and after it."""
    return (
        optimizer._optimizer_state_dict_pre_hooks.values(),
        optimizer._optimizer_state_dict_post_hooks.values(),
    )


def load_hooks(optimizer: torch.optim.Optimizer) -> tuple[Hooks, Hooks]:
    """Those to run before `load_state_dict`, and after it."""
    return (
        optimizer._optimizer_load_state_dict_pre_hooks.values(),
        optimizer._optimizer_load_state_dict_post_hooks.values(),
    )


def unwrapped_by_schedulers(step: Function) -> Function:
    """A scheduler leaves a `step` with this mark alone. Dynamo refuses its wrapper."""
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    return step


@_optional(lambda function, caller: function, "only eight optimizers of a process can compile")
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
    """A constant by which traced code can name `owner`, which keeps it as its `token`."""
    keep_dynamo_out_of_our_groups()
    token = f"owner {next(_serial_numbers)}"
    _owners[token] = owner
    return token


def while_tracing(method: Function) -> Function:
    """Have Dynamo run a method of a registered object once, on the host, and record nothing.

    Its arguments must be constants, and it returns a flag or None. Eager code just calls it.
    """
    return _bridged(method, lambda token, *constants: method(_owners[token], *constants))


def before_each_run(method: Function) -> Function:
    """Like `while_tracing`, and the method runs again before the guards of each call.

    Whatever it brings up to date, the guards then see. If it raises, the graph is traced again,
    and the error reaches the caller from there.
    """

    def run_and_guard(token: str) -> None:
        from torch._dynamo.guards import install_guard
        from torch._dynamo.source import GlobalStateSource

        _moves.happened = False
        method(_owners[token])
        if _moves.happened:
            _trace_again(token)
        install_guard(GlobalStateSource().make_guard(_guard_that_calls(token, method)))

    return _bridged(method, run_and_guard)


def _bridged(method: Function, on_host: Callable[..., Any]) -> Function:
    def constant(token: str, *constants: Any) -> bool:
        return bool(on_host(token, *constants))

    def bridge(owner: Any, *constants: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return constant(owner.token, *constants)
        return method(owner, *constants)

    constant._dynamo_marked_constant = True  # type: ignore[attr-defined]
    bridge.__doc__ = method.__doc__
    return cast(Function, bridge)


def note_move() -> None:
    """Say that a tensor has been moved or replaced, so that a trace in progress starts again."""
    _moves.happened = True


def review_inputs(token: str, objects: Callable[[list[Tensor]], bool]) -> None:
    """While Dynamo traces: start again if a function `objects` to the finished graph's inputs."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output = InstructionTranslator.current_tx().output

    def review(graph: torch.fx.GraphModule) -> None:
        held = [node.target for node in graph.graph.nodes if node.op == "get_attr"]
        inputs = [argument.example for argument in output.graphargs]
        inputs += [*graph.parameters(), *(operator.attrgetter(name)(graph) for name in held)]
        if objects([each for each in inputs if isinstance(each, Tensor)]):
            _trace_again(token)
        _pin_arguments(output.guards)

    output.add_graph_finalizer(review)


def _pin_arguments(guards: Iterable[Any]) -> None:
    """Guard the identity of each argument that is also one of an optimizer's weights or state.

    Dynamo merges the two into one input, and then drops the guard that they still are the same.
    """
    from torch._dynamo import source
    from torch._dynamo.guards import GuardBuilder, install_guard

    def is_argument(each: Any) -> bool:
        while isinstance(each, source.GetItemSource):
            each = each.base
        return isinstance(each, source.LocalSource)

    for guard in list(guards):
        if getattr(guard.create_fn, "func", None) is GuardBuilder.DUPLICATE_INPUT:
            pair = guard.originating_source, guard.create_fn.keywords["source_b"]
            for own, other in (pair, pair[::-1]):
                is_new_each_step = getattr(other, "member", None) == "grad"
                if (
                    is_argument(own)
                    and source.is_from_optimizer_source(other)
                    and not is_new_each_step
                ):
                    install_guard(own.make_guard(GuardBuilder.ID_MATCH))


def _trace_again(token: str) -> None:
    from torch._dynamo.exc import RestartAnalysis
    from torch._dynamo.symbolic_convert import InstructionTranslator

    log = InstructionTranslator.current_tx().speculation_log  # it alone outlasts a restart
    restarts = vars(log).setdefault("static_optim_restarts", [])
    restarts.append(token)
    if restarts.count(token) > _MOST_RESTARTS:
        raise ValueError(
            "Two optimizers with packed=True take a weight from each other, so one graph cannot "
            "hold both steps. Give each weight to one of them, or leave one unpacked"
        )
    log.clear()
    raise RestartAnalysis


@functools.lru_cache(maxsize=64)  # Dynamo installs equal guards once
def _guard_that_calls(token: str, method: Callable[[Any], Any]) -> Callable[[Any, Any], None]:
    def run(frame_locals: Any) -> bool:
        try:
            method(_owners[token])
        except Exception:
            return False
        return True

    def OPTIMIZER_IS_PREPARED(builder: Any, guard: Any) -> None:
        add, text = builder.guard_manager.root.add_lambda_guard, [f"{token}: {method.__name__}()"]
        try:
            add(run, text, None)
        except TypeError:  # an older torch takes no stack
            add(run, text)

    return OPTIMIZER_IS_PREPARED


def can_write_lists(name: str) -> bool:
    """In traced code: whether this operator of ours, which writes to a list, is safe to call."""
    return _TAKES_LISTS and _read_before_writing(name)


@functools.cache
@_optional(lambda name: False, "a step takes longer to compile")
def _read_before_writing(name: str) -> bool:
    """Have Inductor compute what reads the old values before it calls the operator.

    By itself it does so just after the call, from the new values.
    """
    from torch._inductor import graph, lowering, virtualized

    overload = getattr(torch.ops.static_optim, name).default
    call, finish_reads = (
        lowering.fallback_handler(overload),
        graph.GraphLowering.mark_buffer_mutated,
    )

    @lowering.register_lowering(overload, type_promotion_kind=None)
    def lowered(tensors: Any, *others: Any) -> Any:
        for tensor in tensors:
            tensor.realize()
            finish_reads(virtualized.V.graph, tensor.get_name())
        return call(tensors, *others)

    return True


# What torch.compiler.assume_constant_result does, without importing Dynamo.
can_write_lists._dynamo_marked_constant = True  # type: ignore[attr-defined]


def never_traced(function: Function) -> Function:
    return cast(Function, torch._disable_dynamo(function))


@functools.cache
@_optional(lambda: None, "compiled code that reads param_groups may recompile")
def keep_dynamo_out_of_our_groups() -> None:
    """Exempt our optimizers, and no others, from one of Dynamo's special cases.

    On any read of `param_groups` it edits the groups as if they were exactly dicts, and guards on
    every float in them.
    """
    from torch._dynamo.variables.optimizer import OptimizerVariable

    edit_groups = OptimizerVariable._set_capturable

    def edit_foreign_groups(variable: Any, tx: Any) -> None:
        if not isinstance(variable.value, TorchProtocols):
            edit_groups(variable, tx)

    OptimizerVariable._set_capturable = edit_foreign_groups  # type: ignore[method-assign,assignment]


@_optional(lambda tensor: None, "a compiled step cannot use CUDA graphs")
def mark_static(tensor: Tensor) -> None:
    """Let CUDA graphs record the address of an input that the graph writes to."""
    # Before it inlined modules, in torch 2.5, Dynamo built a marked tensor into the graph.
    inlines = torch.__version__ >= "2.10" or torch._dynamo.config.inline_inbuilt_nn_modules
    torch._dynamo.mark_static_address(tensor, guard=not inlines)


def mark_static_unguarded(tensor: Tensor) -> None:
    """For a tensor that a later plan will replace with another object."""
    if torch.__version__ >= "2.5":
        mark_static(tensor)


@_optional(lambda tensors: True, "a packed step takes longer to compile")
def are_any_traced(tensors: Sequence[Tensor]) -> bool:
    """While Dynamo traces: whether the code so far has touched one of these."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    touched = InstructionTranslator.current_tx().output.side_effects.id_to_variable
    return any(id(tensor) in touched for tensor in tensors)


@_optional(lambda tensors: torch.cat([t.reshape(-1) for t in tensors]), "a step takes longer")
def concatenated(tensors: list[Tensor]) -> Tensor:
    """May be a view, if there is just one."""
    return torch._utils._flatten_dense_tensors(tensors)


def _split_like(flat: Tensor, likes: list[Tensor]) -> Sequence[Tensor]:
    sizes = [like.numel() for like in likes]
    return list(map(Tensor.view_as, flat[: sum(sizes)].split(sizes), likes))


@_optional(_split_like, "a step takes longer")
def split_like(flat: Tensor, likes: list[Tensor]) -> Sequence[Tensor]:
    return torch._utils._unflatten_dense_tensors(flat, likes)


def dispatch_mode(handle: Callable[[Any, Any, dict[str, Any]], Any]) -> Any:
    """A context in which `handle(operator, args, kwargs)` runs in place of each ATen operator."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return handle(op, args, kwargs or {})

    return Mode()


def writes_in_place(op: Any) -> bool:
    return op._schema.is_mutable


def _by_public_name() -> bool:
    return getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)


# Each step asks, and the public name takes ten times as long.
allows_fp16_accumulation = getattr(torch._C, "_get_cublas_allow_fp16_accumulation", _by_public_name)


def is_profiling() -> bool:
    return getattr(torch.autograd.profiler, "_is_profiler_enabled", True)


@_optional(lambda: True, "every step takes the plain path")
def is_intercepted() -> bool:
    """Whether a tracer other than Dynamo is recording operators, and would miss a raw kernel."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch.jit.is_tracing()


@_optional(lambda templates: lambda *tensors: False, "a step spends longer on the host")
def layout_check(templates: Sequence[Tensor]) -> Callable[..., bool]:
    """A fast test that passes only for the templates' types, devices, shapes and strides."""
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


@_optional(lambda tensor: 2**31, "small tensors are not packed")
def tensors_on_storage(tensor: Tensor) -> int:
    """How many tensors use this one's storage, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` is a user too


def version(tensor: Tensor) -> int:
    """Rises whenever an operator writes to the tensor or to a view of it."""
    return 0 if tensor.is_inference() else tensor._version


def increment_versions(tensors: list[Tensor]) -> None:
    if _TAKES_LISTS:
        torch.autograd.graph.increment_version(tensors)
    else:
        for tensor in tensors:
            torch.autograd.graph.increment_version(tensor)


def own_parameters(module: object) -> dict[str, Any]:
    """The table in which a module holds its parameters, or an empty one if it has none."""
    return table if isinstance(table := getattr(module, "_parameters", None), dict) else {}


def own_modules(module: object) -> dict[str, Any]:
    """Likewise for its children."""
    return table if isinstance(table := getattr(module, "_modules", None), dict) else {}


def checkpoint_name(model: Any, name: str) -> str:
    """A parameter's name in `torch.distributed.checkpoint`, which leaves out wrappers."""
    from torch.distributed.checkpoint.state_dict import _get_fqns

    (canonical,) = _get_fqns(model, name)
    return canonical
