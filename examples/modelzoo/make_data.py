"""Write Python's own documentation, one token for each byte, where the YAML files look for it."""

from pathlib import Path
from pydoc_data.topics import topics

import h5py
import numpy as np

folder = Path("tiny_gpt2_data")
folder.mkdir(exist_ok=True)
tokens = np.frombuffer("\n".join(topics.values()).encode(), dtype=np.uint8)
with h5py.File(folder / "text.h5", "w") as file:
    file["data"] = tokens.astype(np.int32)
print(f"Wrote {len(tokens):,} tokens to {folder}")
