"""The global random number generators, so that runs can be repeated and the caller's kept."""

import pickle
import random
import sys
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Generators:
    """The states of Python's generator, torch's on the CPU, and NumPy's if it is loaded."""

    of_python: tuple
    of_torch: bytes
    of_numpy: bytes | None

    @classmethod
    def now(cls) -> "Generators":
        numpy = sys.modules.get("numpy")
        of_numpy = pickle.dumps(numpy.random.get_state()) if numpy else None
        return cls(random.getstate(), bytes(torch.get_rng_state().tolist()), of_numpy)

    def restore(self) -> None:
        random.setstate(self.of_python)
        torch.set_rng_state(torch.frombuffer(bytearray(self.of_torch), dtype=torch.uint8))
        if self.of_numpy is not None:
            sys.modules["numpy"].random.set_state(pickle.loads(self.of_numpy))
