"""Time the step beside another checkout's on a GPU: python -m benchmarks.against CHECKOUT

Each checkout has a process of its own. They take turns at every case, so both meet the same host.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.contenders import ALGORITHMS, PRECISIONS

# Run by both checkouts, each with its own `benchmarks`. It answers a case with its two times.
WORKER = """
import json, sys, warnings
from benchmarks import step_time
from benchmarks.contenders import ALGORITHMS, PRECISIONS
from benchmarks.workloads import parameters_with_gradients

warnings.simplefilter("ignore")
step_time.snapshot.library().result()
for line in sys.stdin:
    key, workload, precision = json.loads(line)
    algorithm = ALGORITHMS[key]
    params = parameters_with_gradients(algorithm.workloads[workload], PRECISIONS[precision][0])
    print(json.dumps(step_time.time_steps(algorithm.ours(precision), params)), flush=True)
    del params
"""


class Worker:
    def __init__(self, checkout: Path) -> None:
        folders = [checkout, checkout / "backends"]
        self.process = subprocess.Popen(
            [sys.executable, "-c", WORKER],
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(str(f.resolve()) for f in folders)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def slower_time(self, case: tuple[str, str, str]) -> float:
        print(json.dumps(case), file=self.process.stdin, flush=True)
        return max(json.loads(self.process.stdout.readline()).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS))
    parser.add_argument("--workloads", nargs="+", help="by default, all of each algorithm's")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS)[:2])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    workers = Worker(Path(__file__).parents[1]), Worker(args.checkout)
    for key in args.algorithms:
        for precision in args.precisions:
            cells = []
            for workload in ALGORITHMS[key].workloads:
                if args.workloads is None or workload in args.workloads:
                    case = key, workload, precision
                    rounds = [[w.slower_time(case) for w in workers] for _ in range(args.rounds)]
                    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
                    cells.append(f"{workload} {ours:.2f}/{theirs:.2f} ({ours / theirs:.2f})")
            print(f"{key} {precision}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
