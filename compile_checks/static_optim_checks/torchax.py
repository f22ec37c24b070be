"""The probe for torchax: its own training step must be traced once, under a moving rate."""

import re
import time
from typing import Any

import jax
import torch
import torchax
from torch import Tensor, nn
from torchax.interop import jax_view, torch_view
from torchax.train import make_train_step

from static_optim_backends.torchax import as_optax

from .observation import Observation, Recompile
from .subject import Subject
from .workload import Workload

_HALF_PRODUCT = re.compile(r"stablehlo\.dot_general.*xb?f16>")


class _Loss(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.model, self.loss = workload.model, workload.loss

    def forward(self, batch: Any) -> Tensor:
        return self.loss(self.model, batch)


def probe(subject: Subject) -> Observation:
    observation = Observation()
    if (hardware := jax.default_backend()) != "tpu":
        observation.notes.append(f"It ran on JAX's {hardware.upper()} device, not on a TPU.")
    try:
        if subject.own_step is not None:
            raise ValueError("torchax makes the training step, so it cannot run yours.")
        _train(subject, observation)
    except Exception as error:
        observation.findings.append(subject.failure(error))
    return observation


def _train(subject: Subject, observation: Observation) -> None:
    env, model = torchax.default_env(), subject.new_model("cpu")
    routing = {"model": model} if subject.takes_model else {}
    optimizer = as_optax(subject.factory, **subject.arguments, **routing)  # type: ignore[arg-type]
    whole = _Loss(subject.workload._replace(model=model))
    named = dict(model.named_parameters()) | dict(model.named_buffers())
    weights = env.t2j_copy({k: x.detach() for k, x in named.items() if x.requires_grad})
    buffers = env.t2j_copy({k: x for k, x in named.items() if not x.requires_grad})
    batch = env.t2j_copy(subject.new_batch("cpu"))

    def loss_of(weights: Any, buffers: Any, batch: Any) -> Tensor:
        tensors = {f"model.{name}": tensor for name, tensor in (weights | buffers).items()}
        return torch.func.functional_call(whole, tensors, (batch,))

    train_step = make_train_step(loss_of, lambda loss, _: loss, optimizer)

    def traced(weights: Any, state: Any) -> Any:
        observation.compiles += 1
        return jax_view(train_step(*torch_view((weights, buffers, state, batch)), None)[1:])

    step, state = jax.jit(traced, donate_argnums=(0, 1)), optimizer.init(weights)
    rates: list[Any] = [
        float(group["lr"][0]) if "lr" in group else None for group in state["groups"]
    ]
    for index in range(subject.steps):
        for group in (group for group, rate in enumerate(rates) if rate):
            rate = rates[group] * subject.lr_factor(index)
            state = optimizer.with_settings(state, group, lr=rate)
        before, start = observation.compiles, time.perf_counter()
        if index == 0:
            graph = step.lower(weights, state).as_text()
            observation.graphs["torchax-step-1.stablehlo.mlir"] = graph
            observation.operations = len(re.findall(r'= "?stablehlo\.', graph))
            observation.has_half_products = bool(_HALF_PRODUCT.search(graph))
        weights, state = jax.block_until_ready(step(weights, state))
        observation.times.append((time.perf_counter() - start, observation.compiles > before))
        if index > 0 and observation.compiles > before:
            message = f"Step {index + 1} is traced again: its inputs have changed."
            observation.recompiles.append(Recompile(index, subject.location, message))
        of_state = {f"{k} of {n}": x for n, own in state["params"].items() for k, x in own.items()}
        observation.snapshots[index] = env.j2t_copy(buffers | weights | of_state)
