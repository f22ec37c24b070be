"""The validator's `cerebras` backend."""

from functools import partial
from typing import Any

import cerebras.pytorch as cstorch

from ..subject import Observation, Subject, snapshot
from . import adapting
from .isolation import isolated
from .lowering import lower


def probe(subject: Subject) -> Observation:
    """Lower a step to CIRH. If that is sound, train on Cerebras's CPU backend for the numbers."""
    observation = isolated(partial(lower, subject))
    if not observation.findings:
        training = isolated(partial(_train, subject))
        observation.findings, observation.snapshots = training.findings, training.snapshots
    return observation


def _train(subject: Subject) -> Observation:
    observation = Observation()
    model = subject.new_model()
    cstorch.compile(model, cstorch.backend("CPU"))

    @cstorch.trace
    def step(batch: Any) -> None:
        optimizer.zero_grad()
        loss = subject.workload.loss(model, batch)
        loss.backward()
        adapting.step(optimizer, loss)

    try:
        optimizer = adapting.new_optimizer(subject, model)
        loader = cstorch.utils.data.DataLoader(list, [subject.new_batch()] * subject.steps)
        for index, batch in enumerate(cstorch.utils.data.DataExecutor(loader, subject.steps)):
            subject.schedule(optimizer, index)
            step(batch)
            observation.snapshots[index] = snapshot(model, optimizer)
    except Exception as error:
        observation.findings.append(subject.failure(error))
    return observation
