"""Putting averages in place of the weights for a while."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from static_optim.backends.dtensor.layout import is_dtensor, local, whole_of
from static_optim.rules.algorithm import Tensors
from static_optim.runtime.engine import Engine

Averages = dict[Tensor, tuple[str, str]]  # by parameter, the names of an average and of its count


def averages_in(engine: Engine) -> Averages:
    """Where each parameter's average is. Of several, the last that is declared counts."""
    engine.store.catch_up()
    return {
        member.param: (name, spec.averaged_over)
        for member in engine.store.survey().members
        for name, spec in member.specs.items()
        if spec.averaged_over is not None
    }


def kept_average(weight: Tensor, state: Tensors, kept: tuple[str, str]) -> Tensor:
    name, count = kept
    return torch.where(state[count].reshape(()) > 0, local(state[name]).to(weight.dtype), weight)


def require_reachable_weights(engine: Engine) -> None:
    """Raise `RuntimeError` if a write to the parameters would not reach the model."""
    for param in (key for key in engine.store.state if isinstance(key, Tensor)):
        is_wrapped = engine.surveyor.wrapper or engine.surveyor.hidden_sharder(param) == "DeepSpeed"
        if param.device.type == "lazy" or is_wrapped:
            raise RuntimeError(
                "Cerebras and every ZeRO keep the model's weights out of the optimizer's "
                "reach. Load a checkpoint of both into a plain model, and take the average there."
            )


def renew_gathered_copies(engine: Engine, params: Iterable[Tensor]) -> None:
    """Pass new weights on to FSDP's copies, which its next forward pass would use as they are."""
    for param in params:
        for copy in engine.store.follower.gathered_copies(param):
            whole = whole_of(param)
            if is_dtensor(copy):
                from torch.distributed.tensor import distribute_tensor

                whole = distribute_tensor(whole, copy.device_mesh, copy.placements)  # type: ignore[attr-defined]
            local(copy).copy_(local(whole))


@contextmanager
def swapped_in(engine: Engine, averages: Averages) -> Iterator[None]:
    """The weights come back bit for bit. No step may run meanwhile."""
    engine.prepare()
    require_reachable_weights(engine)
    trained = {param: local(param).detach().clone() for param in averages}
    engine.swaps += 1
    try:
        with torch.no_grad():
            for param, kept in averages.items():
                local(param).copy_(kept_average(local(param), engine.store.state[param], kept))
            renew_gathered_copies(engine, averages)
        yield
    finally:
        engine.swaps -= 1
        with torch.no_grad():
            for param, weight in trained.items():
                local(param).copy_(weight)
            renew_gathered_copies(engine, averages)
