"""What one rank keeps and does in a sharded step of Llama 3 8B: python -m benchmarks.many_ranks

The tensors and the process group are torch's fake ones, so this takes no memory and connects to
nothing. It counts for rank 0, which has the largest share.
"""

import argparse
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import static_optim
from benchmarks.workloads import Shapes, llama

ALGORITHMS = ("AdamW", "Hybrid", "SOAP")
LLAMA_8B = [*llama(4096, 1024, 14336, layers=32), (128256, 4096)]


class Tally(TorchDispatchMode):
    """Counts the operators that are not views, the collectives, and the bytes given to those."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "c10d":
            sent = args[0] if "allreduce" in op.name() else [args[1]]
            self.counts.update(collectives=1, sent=sum(tensor.nbytes for tensor in sent))
        elif op.namespace == "aten":
            self.counts.update(operators=not op.is_view)
        return op(*args, **kwargs or {})


def build(name: str, params: list[nn.Parameter]) -> static_optim.Optimizer:
    if name != "Hybrid":
        return getattr(static_optim, name)(params, max_grad_norm=1.0)
    hidden = params[1:-1]
    roles = {
        "sinkhorn": [params[0], params[-1]],
        "muon": [param for param in hidden if param.ndim == 2],
        "adamw": [param for param in hidden if param.ndim == 1],
    }
    groups = [{"params": own, "algorithm": role} for role, own in roles.items()]
    return static_optim.Hybrid(groups, max_grad_norm=1.0)


def costs(name: str, ranks: int, shapes: Shapes) -> Counter[str]:
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        mesh = init_device_mesh("cpu", (ranks,))

        def sharded(shape: tuple[int, ...]) -> Tensor:
            part = torch.empty(-(-shape[0] // ranks), *shape[1:])
            stride = torch.empty(shape, device="meta").stride()
            return DTensor.from_local(part, mesh, [Shard(0)], shape=shape, stride=stride)

        with FakeTensorMode(allow_non_fake_inputs=True):
            params = [nn.Parameter(sharded(shape)) for shape in shapes]
            for param in params:
                param.grad = sharded(param.shape)
            optimizer = build(name, params)
            optimizer.step()
            with Tally() as tally:
                optimizer.step()
        state = [tensor for held in optimizer.state.values() for tensor in held.values()]
        kept = sum((x.to_local() if isinstance(x, DTensor) else x).nbytes for x in state)
        return tally.counts + Counter(state=kept)
    finally:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 256, 1024])
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    options = parser.parse_args()
    print("| | Ranks | State, MB | Sent, MB | Collectives | Operators |\n" + "|---" * 6 + "|")
    for name in options.algorithms:
        for ranks in options.ranks:
            found = costs(name, ranks, LLAMA_8B)
            cells = [ranks, found["state"] / 1e6, found["sent"] / 1e6]
            cells += [found["collectives"], found["operators"]]
            print(f"| {name} | " + " | ".join(f"{cell:,.0f}" for cell in cells) + " |", flush=True)


if __name__ == "__main__":
    main()
