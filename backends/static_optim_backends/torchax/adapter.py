"""The pure function on JAX's arrays, with optax's interface. No arithmetic lives here."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torchax
from torchax.interop import jax_view, torch_view

import static_optim
from static_optim import Functional, Optimizer, Statistics
from static_optim.backends.pure import independently
from static_optim.pure import converting
from static_optim.rules import codes
from static_optim.rules.primitives import lowered
from static_optim_backends.torchax import sharding

Tree = Any  # dicts, lists and tuples of JAX's arrays, or of torchax's tensors


def _bitcast(dtype: Any) -> Callable[[Any], Any]:
    return lambda tensor: torch_view(jax.lax.bitcast_convert_type(tensor.jax(), dtype))


def _traced_once_for_each_shape(function: Callable[..., Any], count: int, *operands: Any) -> Any:
    """Each operator takes torchax long to trace, and a model has few shapes."""
    arrays = jax_view(operands)
    each = [_for_one(function, [x and [x[index]] for x in arrays]) for index in range(count)]
    return [], torch_view([list(values) for values in zip(*each, strict=True)])


@partial(jax.jit, static_argnums=0)
def _for_one(function: Callable[..., Any], operands: Tree) -> Tree:
    return jax_view([values[0] for values in function(1, *torch_view(operands))[1]])


_LOWERINGS: dict[Any, Any] = {
    independently: _traced_once_for_each_shape,
    codes.as_bits: _bitcast(jnp.int32),  # torchax would take the dtype in `view(dtype)` for a shape
    codes.from_bits: _bitcast(jnp.float32),
}


def as_optax(algorithm: type[Optimizer], **arguments: Any) -> "Transformation":
    """`static_optim.functional`, with the same arguments, for `torchax.train.make_train_step`."""
    return Transformation(static_optim.functional(algorithm, **arguments))


class Transformation:
    """Has optax's `init` and `update`, and the other methods of `static_optim.Functional`.

    Each takes JAX's arrays or torchax's tensors, and gives back the same kind.
    """

    def __init__(self, function: Functional) -> None:
        self._function = function
        self._shardings: dict[Any, tuple[Tree, Tree]] = {}  # a traced array does not show its own

    def init(self, params: Tree) -> Tree:
        """The state, made where it is to lie: beside each weight, and sharded like it."""
        arrays = _arrays(params)
        _call(self._function._layout_for, arrays, gives_arrays=False)
        make = lambda weights: _call(self._function.init, weights)  # noqa: E731
        placed = self._place(jax.eval_shape(make, arrays), arrays)
        return _like(params, jax.jit(make, out_shardings=placed)(arrays))

    def update(self, grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        """What to add to the weights, in at least float32, and the new state."""
        if params is None:
            raise ValueError("update needs the weights, as its third argument")
        old = _arrays(params)
        # By default a TPU rounds float32 operands to bfloat16, which ruins an eigenbasis.
        with jax.default_matmul_precision("highest"):
            new, state = _call(self._function.update, _arrays(grads), _arrays(state), old)
        updates = {name: _wide(new[name]) - _wide(old[name]) for name in old}
        if (
            placed := self._shardings.get(_outline(old))
        ) is not None:  # which lets XLA reuse buffers
            updates, state = jax.lax.with_sharding_constraint((updates, state), placed)
        return _like(params, (updates, state))

    def with_settings(self, state: Tree, group: int | None = None, **settings: Any) -> Tree:
        old = _arrays(state)
        new = _call(lambda own: self._function.with_settings(own, group, **settings), old)
        keep = lambda x, like: x if x is like else jax.device_put(x, like.sharding)  # noqa: E731
        return _like(state, jax.tree.map(keep, new, old))

    def averaged(self, state: Tree, params: Tree) -> Tree:
        return _like(params, _call(self._function.averaged, _arrays(state), _arrays(params)))

    def statistics(self, state: Tree) -> Statistics:
        """Its vectors are on the CPU."""
        found = _call(self._function.statistics, _arrays(state), gives_arrays=False)
        return Statistics(_on_cpu(jax_view(dict(found))), found.names)

    def to_state_dict(self, state: Tree) -> dict[str, Any]:
        """A copy on the CPU, in the form of the class's `state_dict()`."""
        layout = _call(self._function._layout_of, _arrays(state), gives_arrays=False)
        return converting.to_state_dict(layout, _on_cpu(_arrays(state)))

    def from_state_dict(self, state_dict: Mapping[str, Any], params: Tree) -> Tree:
        arrays = _arrays(params)
        layout = _call(self._function._layout_for, arrays, gives_arrays=False)
        recipe, weights = self._function._recipe, _on_cpu(arrays)
        loaded = converting.from_state_dict(recipe, layout, state_dict, weights)
        state = jax.tree.map(torchax.default_env().t2j_copy, loaded)
        return _like(params, jax.device_put(state, self._place(state, arrays)))

    def _place(self, state: Tree, params: Tree) -> Tree:
        placed = sharding.of_state(state, params)
        if placed is not None:
            self._shardings[_outline(params)] = {k: x.sharding for k, x in params.items()}, placed
        return placed


def _call(function: Callable[..., Any], *arguments: Tree, gives_arrays: bool = True) -> Any:
    with torchax.default_env(), lowered(_LOWERINGS):
        result = function(*torch_view(arguments))
    return jax_view(result) if gives_arrays else result


def _arrays(tree: Tree) -> Tree:
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, torch.Tensor) and leaf.device.type != "jax":
            raise TypeError(f'a tensor lies on {leaf.device}: move the model with .to("jax") first')
    return jax_view(tree)


def _like(given: Tree, tree: Tree) -> Tree:
    return torch_view(tree) if isinstance(jax.tree.leaves(given)[0], torch.Tensor) else tree


def _on_cpu(tree: Tree) -> Tree:
    return jax.tree.map(torchax.default_env().j2t_copy, tree)


def _outline(params: Tree) -> Any:
    return frozenset((name, array.shape) for name, array in params.items())


def _wide(array: jax.Array) -> jax.Array:
    """So that adding the difference to a 16-bit weight gives the new one exactly."""
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))
