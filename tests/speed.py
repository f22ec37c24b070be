"""What makes the tests take less time. None of it changes what they check."""

import dataclasses
import gc
import importlib.util
import logging
import multiprocessing
import os
import types

import torch


def configure():
    gc.set_threshold(100_000)  # Dynamo makes objects by the million, beside a heap that stays
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # a pool imports torch again
    if not torch.cuda.is_available():
        os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # its probes take many seconds
        _spare_tritons_interpreter()
    config = importlib.import_module("torch._dynamo.config")  # only now, as it may import Triton
    for name in ("log_compilation_metrics", "run_gc_after_compile"):
        if hasattr(config, name):
            setattr(config, name, False)
    # pytest gives this logger a handler, which has Dynamo print every graph and guard for it.
    logging.getLogger("torch.__trace").addHandler = lambda handler: None


def forks():
    """A context whose processes are forks of one that has done the imports, which take seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "tests.distributed.test_models"])
    return context


def _spare_tritons_interpreter():
    if importlib.util.find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    if hasattr(interpreter, "_LangPatchScope"):
        _patch_the_language_once_for_each_launch(interpreter)
        # It works out each integer's overflow, for an assertion that it then does not make.
        builder = interpreter.interpreter_builder
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _patch_the_language_once_for_each_launch(interpreter):
    """The interpreter does it again at each call inside a kernel, which is half of its time."""
    call, launch = interpreter.InterpretedFunction.__call__, interpreter.GridExecutor.__call__
    patched = set()  # the modules whose view of the language this launch has patched

    def launch_afresh(executor, *args, **kwargs):
        patched.clear()
        return launch(executor, *args, **kwargs)

    def call_inside(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter.InterpretedFunction.__call__ = call_inside


def _call(function):
    return function()


# CPython maps and unmaps memory whenever a deep recursion crosses the end of a block of frames,
# which Dynamo's does all the time. A frame of this size has it take one block of 2 MB.
in_a_large_frame = types.FunctionType(_call.__code__.replace(co_stacksize=2**17), {})
