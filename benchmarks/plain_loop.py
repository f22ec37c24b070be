"""An ordinary training loop that sees faults without the validator, to confirm its verdicts."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# The validator's schedule, so that both meet the same rates.
FACTORS = [0.0, 0.5, *(0.0 if step == 8 else 0.8 ** (step - 2) for step in range(2, 12))]
MIDDLE = 7

Factory = Callable[..., torch.optim.Optimizer]


class Loop:
    def __init__(self, factory: Factory, workload: Any, device: str = "cpu") -> None:
        model, batch, self.loss = workload
        self.model: nn.Module = copy.deepcopy(model).to(device)
        self.batch = [part.to(device) for part in batch]
        self.optimizer = factory(list(self.model.parameters()))
        getattr(self.optimizer, "train", lambda: None)()
        self.step = self.optimizer.step
        self.rates = [group.get("lr") for group in self.optimizer.param_groups]

    def train(self, factors: list[float]) -> "Loop":
        for factor in factors:
            for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
                if rate is not None:
                    group["lr"] = rate * factor
            self.optimizer.zero_grad()
            self.loss(self.model, self.batch).backward()
            self.step()
        return self

    def weights(self) -> Tensor:
        return torch.cat([param.detach().cpu().flatten() for param in self.model.parameters()])

    def state(self) -> dict[Any, Any]:
        entries = [(id(p), s) for p, s in self.optimizer.state.items() if isinstance(s, dict)]
        return {(owner, key): value for owner, state in entries for key, value in state.items()}


def faults(factory: Factory, workload: Any, backend: str) -> set[str]:
    """Any of "lazy", "resume", "schedule", "cut", "recompile", "mismatch" and "error"."""
    eager = Loop(factory, workload)
    start, state = eager.weights(), eager.state()
    weights = eager.train(FACTORS).weights()
    try:
        resumed = _resumed(factory, workload).weights()
    except Exception:
        resumed = start
    seen = {
        "lazy": eager.state().keys() != state.keys()
        or any(eager.state()[key] is not old for key, old in state.items() if torch.is_tensor(old)),
        "resume": not torch.allclose(resumed, weights, rtol=1e-6, atol=0),
        "schedule": None not in eager.rates
        and torch.equal(Loop(factory, workload).train([1.0] * len(FACTORS)).weights(), weights),
    }
    try:
        loop, graphs, seen["cut"] = (_lazy if backend == "xla" else _compiled)(
            factory, workload, backend
        )
    except Exception:
        seen["error"] = True
    else:
        seen["recompile"] = graphs[-1] > graphs[0]
        dtypes = {getattr(value, "dtype", None) for value in eager.state().values()}
        allowed = (5e-2 if torch.bfloat16 in dtypes else 1e-3) * (weights - start).norm()
        seen["mismatch"] = not (loop.weights() - weights).norm() <= allowed
    return {fault for fault, is_seen in seen.items() if is_seen}


def _resumed(factory: Factory, workload: Any) -> Loop:
    first, second = Loop(factory, workload).train(FACTORS[:MIDDLE]), Loop(factory, workload)
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    return second.train(FACTORS[MIDDLE:])


def _compiled(factory: Factory, workload: Any, backend: str) -> tuple[Loop, list[int], bool]:
    """The loop, how many graphs there are after each step, and whether any graph was cut."""
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    loop, graphs = Loop(factory, workload), []
    name = "aot_eager" if backend == "compile" else backend
    loop.loss, loop.step = (torch.compile(part, backend=name) for part in (loop.loss, loop.step))
    for factor in FACTORS:
        loop.train([factor])
        graphs.append(counters["stats"]["unique_graphs"])
    return loop, graphs, bool(counters["graph_break"])


def _lazy(factory: Factory, workload: Any, backend: str) -> tuple[Loop, list[int], bool]:
    import torch_xla
    from torch_xla.debug import metrics

    def count(name: str) -> int:
        return (metrics.metric_data(name) or (0,))[0]

    loop, hashes, graphs, is_cut = Loop(factory, workload, backend), set(), [], False
    torch_xla.sync()
    for factor in FACTORS:
        metrics.clear_all()
        with torch.autograd.set_multithreading_enabled(False):
            loop.train([factor])
        is_cut |= bool(count("TransferFromDeviceTime") or metrics.executed_fallback_ops())
        # By hash, since the validator has left its graphs in XLA's cache.
        pending = [*loop.model.parameters(), *filter(torch.is_tensor, loop.state().values())]
        hashes.add(torch_xla._XLAC._get_graph_hash([t for t in pending if t.is_xla]))
        graphs.append(len(hashes))
        torch_xla.sync()
    return loop, graphs, is_cut
