"""How the Static* classes are derived, and what ModelZoo sees of them."""

import inspect
import pickle
import subprocess
import sys
from importlib.util import find_spec
from typing import Any, Literal

import cerebras.pytorch as cstorch
import pytest
import torch
from torch.optim.optimizer import ParamsT

import static_optim
from static_optim_backends import cerebras as backend
from static_optim_backends.cerebras.signatures import yaml_signature
from tests.cerebras.support import every_optimizer, in_own_process


@every_optimizer
def test_class_is_theirs_and_ours(name):
    ours, static = getattr(static_optim, name), getattr(backend, f"Static{name}")
    assert issubclass(static, cstorch.optim.Optimizer) and issubclass(static, ours)
    assert static.direction is ours.direction and static.checkpoint_name() == ours.checkpoint_name()
    assert inspect.signature(static) == inspect.signature(ours)
    assert pickle.loads(pickle.dumps(static)) is backend.for_cerebras(static) is static


def test_no_name_hides_one_of_cerebrass():
    def family(cls):
        return {cls}.union(*map(family, cls.__subclasses__()))

    classes = family(cstorch.optim.Optimizer)
    assert len({cls.__name__.lower() for cls in classes}) == len(classes)
    added = {cls.__name__ for cls in classes if not cls.__module__.startswith("cerebras.")}
    assert added == set(backend.__all__) - {"for_cerebras", "averaged_weights"}


@every_optimizer
def test_modelzoo_sees_every_argument_by_name(name):
    parameters = inspect.signature(getattr(backend, f"Static{name}").__init__).parameters
    own = list(inspect.signature(getattr(static_optim, name)).parameters)[1:-1]
    assert list(parameters)[: len(own) + 2] == ["self", "params", *own]
    assert "max_grad_norm" in parameters and "options" not in parameters
    assert parameters["params"].annotation is ParamsT
    assert parameters["lr"].annotation in (float, float | None)


def test_annotations_become_types_that_yaml_has():
    class Odd:
        def __init__(
            self,
            model: torch.nn.Module,
            pair: tuple[float | torch.Tensor | None, float],
            dtype: torch.dtype | None,
            quoted: "NotDefined",  # noqa: F821
            scaler: torch.amp.GradScaler | None,
            bare,
        ): ...

    parameters = list(yaml_signature(Odd).parameters.values())[2:]
    expected = [
        tuple[float | None, float],
        Literal["float32", "bfloat16", "int8"] | None,
        Any,
        Any,
        Any,
        bool,
    ]
    assert [parameter.annotation for parameter in parameters] == expected


@in_own_process
def test_arguments_as_modelzoo_passes_them():
    model = torch.nn.Linear(2, 2)
    cstorch.compile(model)
    optimizer = backend.StaticKFAC(params=model.parameters(), state_dtype="bfloat16")
    assert optimizer.state[model.weight]["momentum_buffer"].dtype == torch.bfloat16
    with pytest.raises(ValueError, match=r"state_dtype must be .* got 'float16'"):
        backend.StaticLamb(model.parameters(), state_dtype="float16")


def test_only_our_optimizers_can_be_derived():
    with pytest.raises(TypeError, match=r"subclass of static_optim\.Optimizer"):
        backend.for_cerebras(torch.optim.SGD)


@pytest.mark.skipif(find_spec("cerebras.modelzoo") is not None, reason="ModelZoo is installed")
def test_console_script_says_that_modelzoo_is_missing():
    command = [sys.executable, "-c", "import static_optim_backends.cerebras.cszoo"]
    assert (
        "needs Cerebras ModelZoo" in subprocess.run(command, capture_output=True, text=True).stderr
    )
