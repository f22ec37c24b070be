"""Where state lies on a JAX mesh."""

from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def of_state(state: dict[str, Any], params: dict[str, jax.Array]) -> Any:
    """A sharding for each of the state's arrays, or None if the weights are on no mesh."""
    shardings = [getattr(param, "sharding", None) for param in params.values()]
    meshes = {each.mesh if isinstance(each, NamedSharding) else None for each in shardings}
    if meshes == {None} or any(isinstance(param, jax.core.Tracer) for param in params.values()):
        return None
    if len(meshes) > 1:
        raise ValueError("put all the weights on one mesh, those that are replicated too")
    mesh: Any = meshes.pop()
    if set(mesh.axis_types) != {AxisType.Auto}:
        raise ValueError("the mesh's axes must be of type Auto, as jax.sharding.Mesh makes them")

    def beside(array: Any, param: jax.Array) -> NamedSharding:
        """It is cut along those of the weight's dimensions that it has too."""
        axes = zip(param.sharding.spec, array.shape, param.shape, strict=False)
        spec = [axis if size == whole else None for axis, size, whole in axes]
        is_cut = array.ndim == param.ndim and any(spec)
        return NamedSharding(mesh, PartitionSpec(*spec if is_cut else ()))

    placed = jax.tree.map(lambda _: NamedSharding(mesh, PartitionSpec()), state)
    for name, own in state["params"].items():
        placed["params"][name] = {key: beside(array, params[name]) for key, array in own.items()}
    return placed
