"""Trace a training step on the CSX backend, lower it to CIRH, and say what is wrong."""

import itertools
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from traceback import FrameSummary
from typing import Any

import cerebras.pytorch as cstorch
from torch import Tensor

from .. import blame
from ..findings import DYNAMIC_SHAPES, Finding, Kind, data_dependence
from ..holdings import is_state, tensors_among
from ..observation import Observation, Recompile
from ..subject import Subject, scheduled_groups
from . import cirh, internals
from .adapting import CerebrasTraining
from .recording import Call, Recording

_ARTIFACTS = "artifacts"
_REFUSED = re.compile(
    r"does not yet support `(?P<traced>[^(`]+)|failed to legalize operation '(?P<lowered>[^']+)'"
)
_READ = re.compile("aten::_local_scalar_dense|Trying to materialize a tensor")


def lower(subject: Subject) -> Observation:
    """Takes over the process: call it through `isolated`."""
    observation = Observation()
    with internals.without_cluster() as graphs:
        try:
            observation.findings += _Lowering(subject, observation).faults(graphs)
        except Exception as error:
            observation.findings.append(_refusal(subject, error))
    observation.compiles = len(graphs)
    if traced := _traced_graph():
        observation.graphs["step-1.torch.mlir"] = traced
    if graphs:
        observation.graphs["step-1.cirh.mlir"] = graphs[0]
    return observation


class _Lowering:
    def __init__(self, subject: Subject, observation: Observation) -> None:
        self.subject, self.observation = subject, observation
        self.backend = internals.lowering_backend(_ARTIFACTS)
        self.training = CerebrasTraining(subject, wrap=_marked)
        optimizer, self.scheduler = self.training.optimizer, None
        has_rates = len(scheduled_groups(optimizer)) == len(optimizer.param_groups)
        if has_rates and subject.own_step is None:
            # This graph never runs, so any rates will do, and a tensor's could not be read.
            self.scheduler = cstorch.optim.lr_scheduler.LinearLR(optimizer, 0.0, 0.1, subject.steps)
        self.recordings: list[Recording] = []

    def faults(self, graphs: list[str]) -> Iterator[Finding]:
        step, start = cstorch.trace(self._step), time.perf_counter()
        loader = cstorch.utils.data.DataLoader(list, [self.training.batch])
        for batch in cstorch.utils.data.DataExecutor(loader, num_steps=1):
            earlier, labels = set(self._tensors()), self._label_attributes()
            cstorch.step_closure(lambda loss: None)(step(batch))
            if self.scheduler is not None:
                cstorch.trace(self.scheduler.step)()
            carried = internals.graph_names(self.backend)
        self.observation.times.append((time.perf_counter() - start, True))

        if not graphs or not graphs[0].strip():
            yield Finding(Kind.NOT_LOWERED, self.subject.location, "The step's CIRH is empty.")
            return
        self.observation.operations = cirh.operations(graphs[0])
        inputs, outputs = cirh.inputs_and_outputs(graphs[0])
        for name, tensor in self._tensors().items():
            # An attribute that the step only overwrites, such as a norm to log, may be dropped.
            matters = name in earlier and (name not in labels or labels[name] in inputs)
            written = tensor in self.recordings[0].writers
            if matters and written and carried.get(id(tensor)) not in outputs:
                yield self._lost_update(name, tensor)
        yield from _half_products(self.subject, _traced_graph())

        # Trace the later steps too, and leave the loop before they are lowered.
        for batch in cstorch.utils.data.DataExecutor(loader, num_steps=1):
            for number in range(2, self.subject.steps + 1):
                internals.forget_cast_weights()
                step(batch)
                if drift := self._drift(number):
                    self.observation.recompiles.append(drift)
                    break
            break

    def _step(self, batch: Any) -> Any:
        if not self.recordings:
            self.training.announce_model()
        self.recordings.append(Recording())
        with self.recordings[-1]:
            return self.training.run(batch)

    def _tensors(self) -> dict[str, Tensor]:
        """The parameters and all that the optimizer holds, as far as they are on the device."""
        tensors = tensors_among(self.training.values())
        return {name: tensor for name, tensor in tensors.items() if not tensor.is_cpu}

    def _label_attributes(self) -> dict[str, str]:
        """Name in the graph the tensors that the backend has not, to see which of them it reads."""
        carried = internals.graph_names(self.backend)
        return {
            name: internals.label(tensor, name)
            for name, tensor in self._tensors().items()
            if not is_state(name) and id(tensor) not in carried
        }

    def _lost_update(self, name: str, tensor: Tensor) -> Finding:
        return Finding(
            Kind.NOT_LOWERED,
            self.recordings[0].writers[tensor] or self.subject.location,
            f"The new value of {name} is not an output of the graph, so every step would start "
            "from the old one.",
            "Keep it in state[p], or return the tensor itself, not a copy, from state_dict().",
        )

    def _drift(self, number: int) -> Recompile | None:
        """Cerebras traces one step and repeats it, so a later step that differs never happens."""
        firsts, laters = self.recordings[0].calls, self.recordings[-1].calls
        for first, later in itertools.zip_longest(firsts, laters, fillvalue=Call("nothing", None)):
            if first.text != later.text:
                odd_one = first if len(firsts) > len(laters) else later
                line = odd_one.location or self.subject.location
                message = (
                    f"At `{line.source}`, step {number} calls {later.text} where step 1 calls "
                    f"{first.text}, and Cerebras repeats step 1."
                )
                return Recompile(number - 1, line, message, is_pythons=True)
        return None


def _traced_graph() -> str:
    saved = next(Path(_ARTIFACTS).rglob("torch.mlir"), None)
    return saved.read_text() if saved else ""


def _half_products(subject: Subject, traced: str) -> Iterator[Finding]:
    for stack in filter(_is_optimizers, cirh.stacks_through(internals.HALF_CAST, traced)):
        yield Finding(
            Kind.MISMATCH,
            blame.innermost(stack) or subject.location,
            "Cerebras casts the float32 operands of this product to half precision.",
            "Use torch.ops.aten.matmul, which keeps float32, or cast the operands yourself.",
        )


def _marked(name: str, part: Callable[..., Any]) -> Callable[..., Any]:
    """Give the optimizer's step a frame that shows in the graph's stacks."""

    def _in_step(*args: Any, **kwargs: Any) -> Any:
        return part(*args, **kwargs)

    return _in_step if name == "step" else part


def _is_optimizers(stack: list[FrameSummary]) -> bool:
    """Whether this is the optimizer's step or a hook, and not the model's or the loss's work."""
    callees = [inner for outer, inner in itertools.pairwise(stack) if outer.name == "_call_impl"]
    if callees:
        return callees[-1].name != "forward"
    return any(frame.name == "_in_step" for frame in stack)


def _refusal(subject: Subject, error: Exception) -> Finding:
    text, location = str(error), blame.raised_at(error) or subject.step_location
    if dynamic := DYNAMIC_SHAPES.search(text):
        return data_dependence(location, Kind.DYNAMIC_SHAPE, f"Cerebras refuses {dynamic[0]}.")
    if _READ.search(text):
        return data_dependence(location, Kind.BRANCH if "Called with: (Bool" in text else None)
    if refused := _REFUSED.search(text):
        operation = refused["traced"] or refused["lowered"]
        return Finding(Kind.NOT_LOWERED, location, f"Cerebras cannot lower {operation}.")
    if "has no computational graph" in text:
        message = "The first call of the step changes nothing, and Cerebras repeats that call."
        return Finding(Kind.NOT_LOWERED, location, message, "Accumulate within one call.")
    return subject.failure(error)
