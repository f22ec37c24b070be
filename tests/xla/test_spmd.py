import os
import subprocess
import sys
from pathlib import Path


def test_spmd_cases():
    cases = Path(__file__).with_name("spmd_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "--show-capture=no", str(cases)]
    environment = os.environ | {"CPU_NUM_DEVICES": "4"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
