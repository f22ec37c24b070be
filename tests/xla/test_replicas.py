"""Under `torch_xla.launch`, K-FAC must pool its statistics or the replicas drift apart.

XLA's CPU device cannot run a collective between replicas, so the step is traced and not run.
"""

import os
import subprocess
import sys

PROGRAM = """
import torch, torch_xla, static_optim
from torch_xla.core import xla_model

def trace(index, models):
    model = models[index].to(torch_xla.device())
    optimizer = static_optim.KFAC(model, sweeps=1)
    model(torch.ones(4, 3).to(torch_xla.device())).sum().backward()
    optimizer.step()
    graph = xla_model.get_stablehlo(list(model.parameters()))
    print(f"<{graph.count('stablehlo.all_reduce')}>")

models = [torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 2)) for _ in range(2)]
torch_xla.launch(trace, args=(models,), start_method="fork")
"""


def test_each_replica_pools_all_its_statistics_in_one_all_reduce():
    environment = os.environ | {"CPU_NUM_DEVICES": "2"}
    command = [sys.executable, "-c", PROGRAM]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("<1>") == 2, process.stdout
