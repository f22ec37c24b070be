"""Wall-clock timing, with the host's share included."""

import statistics
import time
from collections.abc import Callable

import torch


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def seconds(work: Callable[[], object]) -> float:
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def median_ms(
    work: Callable[[], object], prepare: Callable[[], object] = lambda: None, budget: float = 0.1
) -> float:
    """After two warm-up calls: 31 calls, or at least 3 if they take more than `budget` seconds."""
    times: list[float] = []
    while len(times) < 5 or (len(times) < 33 and sum(times[2:]) < budget):
        prepare()
        times.append(seconds(work))
    return 1e3 * statistics.median(times[2:])


def copy_bandwidth() -> float:
    """Bytes a second, read and written, of a large copy on the GPU."""
    source = torch.randn(2**29, device="cuda")
    target = torch.empty_like(source)
    ten_copies = median_ms(lambda: [target.copy_(source) for _ in range(10)])
    return 10 * 2 * source.nbytes / (ten_copies / 1e3)
