"""Text for the language models, as tokens. It needs `tokenizers`."""

import random
import sysconfig
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor

VOCABULARY, CONTEXT = 8192, 512
_DOCUMENT = 50_000  # characters


def installed_source() -> Iterator[str]:
    """The Python files of this environment, in a fixed random order."""
    paths = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    random.Random(0).shuffle(paths)
    return (path.read_text(errors="ignore")[:_DOCUMENT] for path in paths)


def pieces_of(path: Path) -> Iterator[str]:
    with path.open(errors="ignore") as file:
        yield from iter(lambda: file.read(_DOCUMENT), "")


def windows(count: int, documents: Callable[[], Iterator[str]] = installed_source) -> Tensor:
    """That many runs of `CONTEXT + 1` tokens, which do not overlap."""
    tokenizer, texts, wanted = ByteLevelBPETokenizer(), documents(), count * (CONTEXT + 1)
    sample = list(islice(texts, 1000))
    tokenizer.train_from_iterator(sample, VOCABULARY, show_progress=False)
    parts: list[Tensor] = []
    while (found := sum(map(len, parts))) < wanted:
        if not (some := list(islice(texts, 500))):
            some, sample = sample, []
        if not some:
            raise SystemExit(f"So many steps need {wanted:,} tokens, and the text has {found:,}.")
        parts += [torch.tensor(e.ids, dtype=torch.int16) for e in tokenizer.encode_batch(some)]
    return torch.cat(parts)[:wanted].view(count, -1)
