"""The validator's `cerebras` backend."""

import os
import traceback
from functools import partial

import cerebras.pytorch as cstorch

from .. import blame
from ..observation import Observation
from ..subject import Subject
from .adapting import CerebrasTraining
from .isolation import isolated
from .lowering import lower


def probe(subject: Subject) -> Observation:
    """Lower a step to CIRH. If that is sound, train on Cerebras's CPU backend for the numbers."""
    observation = isolated(partial(lower, subject))
    observation.notes.append("Neither the cluster's compiler nor a wafer has seen the graph.")
    if observation.findings or observation.recompiles:
        observation.notes.append("A fault ended the check, so the numbers were not compared.")
    else:
        training = isolated(partial(_train, subject))
        observation.findings, observation.snapshots = training.findings, training.snapshots
        observation.notes += training.notes
    return observation


def _train(subject: Subject) -> Observation:
    observation = Observation()
    cstorch.backend("CPU")
    try:
        training = CerebrasTraining(subject)
        step = cstorch.trace(training.run)
        loader = cstorch.utils.data.DataLoader(list, [training.batch] * subject.steps)
        for index, batch in enumerate(cstorch.utils.data.DataExecutor(loader, subject.steps)):
            training.schedule(index)
            step(batch)
            observation.snapshots[index] = training.snapshot()
    except Exception as error:
        # Its dynamic loss scaling, for one, runs only on CSX, where this step has just lowered.
        origin = traceback.extract_tb(error.__traceback__)[-1].filename
        if subject.own_step is not None and origin.startswith(os.path.dirname(cstorch.__file__)):
            reason = f"Cerebras's CPU backend cannot run your step. {blame.summary(error)}"
            observation.notes.append(f"The numbers were not compared. {reason}")
        else:
            observation.findings.append(subject.failure(error))
    return observation
