"""Finding the layers of a model that can be preconditioned."""

from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple, cast

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from static_optim.curvature.geometry import Geometry, geometry_of


class LayerReport(NamedTuple):
    """Whether the weight of one module is preconditioned, and how or why not."""

    name: str
    preconditioned: bool
    reason: str


SIDES = ("input", "output")


class LayerView(NamedTuple):
    """What a rule knows of the layer that its parameter belongs to."""

    groups: int
    outputs: int  # of one group
    inputs: int
    transposed: bool
    with_bias: bool
    is_bias: bool

    def to_matrix(self, weight: Tensor) -> Tensor:
        return (weight.t() if self.transposed else weight).reshape(self[:3])

    def from_matrix(self, matrix: Tensor, like: Tensor) -> Tensor:
        return matrix[0].t() if self.transposed else matrix.reshape(like.shape)


@dataclass(eq=False)
class Layer:
    """One weight and the modules that multiply by it. They pool their statistics."""

    name: str
    modules: list[nn.Module]
    geometry: Geometry
    with_bias: bool = False  # the bias is preconditioned too, as a last column of the weight

    @property
    def weight(self) -> Tensor:
        return cast(Tensor, self.modules[0].weight)

    @property
    def bias(self) -> Tensor | None:
        return cast(Tensor, self.modules[0].bias) if self.with_bias else None

    def view(self, param: Tensor) -> LayerView:
        transposed = getattr(self.geometry, "transposed", False)
        return LayerView(
            *_shape(self.geometry), transposed, self.with_bias, param is not self.weight
        )


def find_layers(model: nn.Module, trained: Container[Tensor]) -> dict[str, Layer | str]:
    """For the name of each module that has parameters, its layer or the reason it has none."""
    uncalled = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    found: dict[str, Layer | str] = {}
    by_weight: dict[Tensor, Layer] = {}
    for name, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        if any(map(is_lazy, own.values())):
            raise ValueError(
                f"layer {name!r} is lazy and has no shape yet: run the model once first"
            )
        geometry, weight = geometry_of(module), own.get("weight")
        if geometry is None:
            if own:
                found[name] = f"{type(module).__name__} is not a Linear or a Conv2d"
        elif weight is None:
            found[name] = "its weight is computed from other parameters"
        elif module in uncalled:
            found[name] = "MultiheadAttention uses its weight without calling it"
        elif geometry.inputs * geometry.outputs == 0:
            found[name] = "its weight is empty"
        else:
            layer = by_weight.setdefault(weight, Layer(name, [], geometry))
            if _shape(geometry) == _shape(layer.geometry):
                layer.modules.append(module)
                found[name] = layer
            else:
                found[name] = f"it uses the weight of {layer.name!r} in another shape"

    # An embedding tied to the head is preconditioned with it.
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and module.weight in by_weight:
            found[name] = by_weight[module.weight]

    biases: set[Tensor] = set()
    for weight, layer in by_weight.items():
        bias, *others = (dict(module.named_parameters()).get("bias") for module in layer.modules)
        if bias is not None and bias not in biases and all(other is bias for other in others):
            # A layer that is frozen whole will most likely be unfrozen whole.
            layer.with_bias = bias in trained or weight not in trained
            biases.add(bias)
    return found


def _shape(geometry: Geometry) -> tuple[int, int, int]:
    return geometry.groups, geometry.outputs, geometry.inputs
