"""Loading whatever a `torch.distributed.checkpoint` holds, where `dcp.load` wants our own keys."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from static_optim import torch_private
from static_optim.rules.state import CODES, SCALES
from static_optim.runtime.optimizer import Optimizer
from static_optim.runtime.store.allocation import assign
from static_optim.runtime.store.storage import as_saved, converted

_OF_THE_GROUPING = ("params", "param_names", "stateless")


def load_distributed(
    folder: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer,
    key: str = "optimizer",
) -> None:
    """Load an optimizer that torch or we have saved with `torch.distributed.checkpoint`.

    It may be nested or flattened, in any storage, and from any number of ranks. Parameters are
    matched by name. Load the model first. Beside its shard, a rank holds one tensor at a time.

    Args:
        model: It gives the names. A rank with several stages of a pipeline passes a list.
        key: Where the optimizer's state dict was in what `dcp.save` got, or "" if it was all of it.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected an optimizer of static_optim, got {type(optimizer).__name__}")
    saved, names = _Checkpoint(folder, key), _names(model, optimizer)
    settings, outlines = saved.settings(list(names.values())), saved.outlines(list(names.values()))
    state: dict[int, Any] = {}
    groups, first = [], 0
    for group in optimizer.param_groups:
        own = [names[param] for param in group["params"]]
        state |= {first + i: outlines[name] for i, name in enumerate(own) if outlines[name]}
        if own:
            merged = _merged(own, settings, [param.requires_grad for param in group["params"]])
            stateless = " ".join(str(i) for i, name in enumerate(own) if not outlines[name])
            merged |= {"stateless": stateless} if "saved_by" in merged else {}
            groups.append(merged | {"params": list(range(first, first := first + len(own)))})
    # This checks everything, and makes the tensors into which the real values are then read.
    optimizer.load_state_dict({"state": state, "param_groups": groups})
    specs = {member.param: member.specs for member in optimizer._engine.store.survey().members}
    for param, name in names.items():
        _fill(
            saved, name, param, outlines[name], optimizer.state.get(param, {}), specs.get(param, {})
        )


def _fill(
    saved: "_Checkpoint", name: str, param: Tensor, outline: Any, held: Any, specs: Any
) -> None:
    """Read each tensor straight into its live one, or else whole, to convert it."""
    large = [
        key for key, value in outline.items() if isinstance(value, Tensor) and value.numel() > 1
    ]
    saved.read({f"state.{name}.{key}": held[key] for key in large if key in held})
    others = [key for key in as_saved(specs, outline, param) if key not in specs]
    for key in (key for key in others if not key.endswith(SCALES)):
        keys = [key, *{key.removesuffix(CODES) + SCALES}.intersection(others)]
        values = saved.read({f"state.{name}.{each}": None for each in keys}).values()
        for own, value in converted(specs, dict(zip(keys, values, strict=True)), param):
            assign(held[own], value)


def _names(model: Any, optimizer: Optimizer) -> dict[Tensor, str]:
    known = {
        param: torch_private.checkpoint_name(part, name)
        for part in ([model] if isinstance(model, nn.Module) else model)
        for name, param in part.named_parameters()
    }
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for param in (param for param in params if param not in known):
        raise ValueError(f"the model lacks the optimizer's parameter of shape {tuple(param.shape)}")
    return {param: known[param] for param in params}


def _merged(names: list[str], settings: dict[str, Any], are_trained: list[bool]) -> dict[str, Any]:
    """The settings that the parameters of one live group were saved with."""
    for name, is_trained in zip(names, are_trained, strict=True):
        if name not in settings and (is_trained or not settings.keys() & set(names)):
            raise ValueError(f"the checkpoint's optimizer has no parameter {name!r}")
    first, *others = [name for name in names if name in settings]
    for name in others:
        for key in settings[first].keys() | settings[name].keys():
            if repr(settings[first].get(key)) != repr(settings[name].get(key)):
                raise ValueError(
                    f"{first!r} and {name!r} are in one group, but were saved with different "
                    f"values of {key}: group them as the run that saved them did"
                )
    return dict(settings[first])


class _Checkpoint:
    """The entries under one key. Each rank reads by itself, so stages may want different ones."""

    def __init__(self, folder: str | os.PathLike[str], key: str) -> None:
        import torch.distributed.checkpoint as dcp

        self._dcp, self._prefix = dcp, f"{key}." if key else ""
        self._reader = dcp.FileSystemReader(folder)
        metadata = self._reader.read_metadata()
        self._reader.read_metadata = lambda *args, **kwargs: metadata  # type: ignore[method-assign]
        everything = metadata.state_dict_metadata
        self._entries: dict[str, Any] = {
            path.removeprefix(self._prefix): entry
            for path, entry in everything.items()
            if path.startswith(self._prefix)
        }
        if not any(path.startswith("param_groups.") for path in self._entries):
            found = sorted({path.partition(".")[0] for path in everything})
            raise ValueError(
                f"the checkpoint has no optimizer under {key!r}; its keys are {found[:9]}"
            )

    def read(self, targets: dict[str, Any]) -> dict[str, Any]:
        """Fill these tensors. In place of None it makes whatever the entry holds."""
        wanted = {self._prefix + p: self._empty(p) if x is None else x for p, x in targets.items()}
        if wanted:
            planner = self._dcp.DefaultLoadPlanner(
                flatten_state_dict=False, flatten_sharded_tensors=False
            )
            self._dcp.load(wanted, storage_reader=self._reader, planner=planner, no_dist=True)
        return {path: wanted[self._prefix + path] for path in targets}

    def _empty(self, path: str, has_memory: bool = True) -> Tensor | None:
        if not hasattr(entry := self._entries[path], "size"):
            return None
        size = entry.size if has_memory else ()
        return torch.zeros(size, dtype=entry.properties.dtype, device="cpu").expand(entry.size)

    def settings(self, names: list[str]) -> dict[str, dict[str, Any]]:
        """The settings of each of these parameters that the checkpoint has, in either form."""
        paths = self._under("param_groups", names)
        if not any(paths.values()):  # it is nested, and the groups go by number
            numbers = {
                path.split(".")[1] for path in self._entries if path.startswith("param_groups.")
            }
            paths = self._under("param_groups", sorted(numbers))
        values = self.read({path: None for own in paths.values() for path in own.values()})
        groups = {
            who: _nested({k: values[p] for k, p in own.items()}) for who, own in paths.items()
        }
        return {
            name: {key: value for key, value in group.items() if key not in _OF_THE_GROUPING}
            for who, group in groups.items()
            for name in group.get("params", [who] if group else [])
        }

    def outlines(self, names: list[str]) -> dict[str, dict[str, Any]]:
        """The state of each, with zeros that take no memory for all but its numbers."""
        paths = self._under("state", names)
        values = {path: self._empty(path, False) for own in paths.values() for path in own.values()}
        nested = {path for own in paths.values() for key, path in own.items() if "." in key}
        values |= self.read(
            {p: None for p, x in values.items() if x is None or x.numel() == 1 or p in nested}
        )
        return {
            name: _nested({k: values[p] for k, p in own.items()}) for name, own in paths.items()
        }

    def _under(self, section: str, owners: list[str]) -> dict[str, dict[str, str]]:
        """For each owner, the paths that begin with its name, by what follows that."""
        found: dict[str, dict[str, str]] = {owner: {} for owner in owners}
        for path in self._entries:
            first, *words = path.split(".")
            for cut in range(1, len(words)) if first == section else ():
                if (owner := ".".join(words[:cut])) in found:
                    found[owner][".".join(words[cut:])] = path
        return found


def _nested(flat: dict[str, Any]) -> Any:
    """With the dicts and lists again that the checkpoint has taken apart."""
    tree, inner = {}, {}  # type: ignore[var-annotated]
    for path, value in flat.items():
        head, dot, rest = path.partition(".")
        if dot:
            inner.setdefault(head, {})[rest] = value
        else:
            tree[head] = value
    tree |= {head: _nested(own) for head, own in inner.items()}
    is_list = tree and tree.keys() == set(map(str, range(len(tree))))
    return [tree[str(index)] for index in range(len(tree))] if is_list else tree
