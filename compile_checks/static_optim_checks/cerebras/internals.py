"""All that the validator needs of Cerebras's private names. A test pins each of them."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest import mock

import cerebras.pytorch as cstorch
from cerebras.pytorch.amp._amp_state import _amp_state
from cerebras.pytorch.backend import BackendMeta, current_backend, ltc_backend
from cerebras.pytorch.lib import cerebras_pytorch_lib
from torch import Tensor

#: The function with which mixed precision casts the operands of a product.
HALF_CAST = "maybe_half"


@contextlib.contextmanager
def without_cluster() -> Iterator[list[str]]:
    """Let a CSX backend with `compile_only=True` run here. Yields each graph that it lowers.

    Tracing and lowering are Cerebras's own. Only the client that would send the result to a
    cluster is replaced, so nothing connects.
    """
    if not logging.getLogger("cerebras").isEnabledFor(logging.WARNING):
        raise RuntimeError(
            "Cerebras's tracer refuses an operation by logging it, so with its warnings silenced "
            "it could accept anything. Set the logger 'cerebras' to WARNING or lower."
        )
    graphs: list[str] = []

    class Recipient:
        """Takes the place of `ApplianceMode`."""

        compile_resp = None

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            pass

        def build_worker_image(self, should_skip: bool) -> contextlib.nullcontext[None]:
            if not should_skip:
                _refuse()
            return contextlib.nullcontext()

        def compute_compile_hash(self, cirh: str, *args: Any) -> int:
            return hash(cirh)

        def get_sidecar_image(self) -> None:
            pass

        def set_sidecar_image(self, image: None) -> None:
            pass

        def compile(self, batch_size: int, cirh: str, *args: Any) -> None:
            graphs.append(cirh)

    # The torch-cirh-opt that pip installs is a script that drops this program's exit status, so
    # a graph that fails to lower comes out empty, with no error.
    tools = os.path.join(os.path.dirname(cstorch.__file__), "lib")
    with (
        mock.patch.multiple(ltc_backend, ApplianceMode=Recipient, ClusterManagementClient=_refuse),
        mock.patch.dict(os.environ, PATH=tools + os.pathsep + os.environ.get("PATH", "")),
    ):
        yield graphs


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "Without a cluster, the CSX backend needs compile_only=True, and ModelZoo needs "
        "`loggers: [{TelemetryLogger: null}]`."
    )


def lowering_backend(artifact_dir: str) -> Any:
    """A CSX backend that only lowers, and whose graphs give the full path of each source line."""
    os.environ["CSTORCH_DEBUG"] = "1"
    backend = cstorch.backend("CSX", compile_only=True, artifact_dir=artifact_dir)
    del os.environ["LTC_IR_DEBUG_ROOT_PATH"]
    cstorch.backends.csx.debug.log_initialization = False
    cstorch.amp.set_half_dtype("bfloat16")
    return backend


def has_csx_backend() -> bool:
    backend = current_backend(raise_exception=False, raise_warning=False)
    return backend is not None and backend.is_csx


def forget_backend() -> None:
    """Allow a new backend, in a process that has inherited a CPU one."""
    BackendMeta.instance.clear()


def forget_cast_weights() -> None:
    """What the backend does before it traces a step."""
    _amp_state.handle._clear_cache()


def label(tensor: Tensor, text: str) -> str:
    """Name a tensor that is not carried between steps. Returns its name in the graph."""
    name = f"placeholder.{text}"  # any other kind of name would have to be an output
    cerebras_pytorch_lib.set_parameter_name(tensor, name)
    return name


def graph_names(backend: Any) -> dict[int, str]:
    """The name in the graph of each tensor that is carried from step to step, by its `id`."""
    implementation = backend._impl
    named: list[tuple[str, Tensor]] = implementation._generate_state_names(
        implementation.state_dict()
    )
    return {id(tensor): name for name, tensor in named}
