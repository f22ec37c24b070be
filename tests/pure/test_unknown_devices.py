"""What a compiler gets on a device type that we do not know. `meta` is one."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from static_optim import SOAP, functional
from tests.pure.common import FACTORIES, NAMES, network, pair, weights
from tests.rules.examples import WATCHING

aten = torch.ops.aten


def operators_in(function, *arguments):
    """Those of the graph that AOTAutograd hands a backend."""
    from torch._dynamo.backends.common import aot_autograd

    found = set()

    def compiler(graph, inputs):
        found.update(node.target for node in graph.graph.nodes if node.op == "call_function")
        return graph

    torch.compile(function, backend=aot_autograd(fw_compiler=compiler), fullgraph=True)(*arguments)
    torch.compiler.reset()
    return {str(each) for each in found if getattr(each, "__name__", "") != "getitem"}


def assert_portable(operators):
    assert len(operators) > 5 and all(each.startswith("aten.") for each in operators), operators
    assert not [each for each in operators if "eigh" in each or "foreach" in each]


@pytest.mark.parametrize("name", ["Hybrid", "KFAC"])
def test_a_compiled_step_has_only_aten_operators(name):
    model = network()[:3].to("meta")
    periodic = dict(sweeps=1, max_factor_size=8) if name == "KFAC" else {}
    optimizer = FACTORIES[name](model, max_grad_norm=1.0, **periodic)

    def backward():
        model(torch.arange(4, device="meta")).sum().backward()

    backward()
    assert_portable(operators_in(lambda: (optimizer.step(), optimizer.zero_grad(False))))
    if name == "KFAC":
        assert_portable(operators_in(model, torch.arange(4, device="meta")))


def captured(function, params):
    params = {name: param.to("meta") for name, param in params.items()}
    grads = {name: torch.empty_like(param) for name, param in params.items()}
    return make_fx(lambda *given: function.update(*given))(grads, function.init(params), params)


@pytest.mark.parametrize("name", NAMES)
def test_so_has_every_pure_function(name):
    model, _, function = pair(name, max_grad_norm=1.0, **WATCHING)
    nodes = captured(function, weights(model)).graph.nodes
    targets = {str(node.target) for node in nodes if node.op == "call_function"}
    assert_portable({each for each in targets if "getitem" not in each})


class LikeATpu(TorchDispatchMode):
    """Runs on the CPU what was captured, with each product's operands rounded to bfloat16."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (aten.mm.default, aten.bmm.default):
            args = tree_map_only(torch.Tensor, lambda x: x.bfloat16().to(x.dtype), args)
        return op(*args, **tree_map_only(torch.device, lambda _: torch.device("cpu"), kwargs or {}))


def test_an_eigenbasis_survives_products_in_bfloat16():
    function, params = functional(SOAP, max_factor_size=64), {"w": torch.zeros(64, 72)}
    grads = {"w": torch.randn(64, 72, generator=torch.Generator().manual_seed(0))}

    def largest_correlation(update):
        state = function.init(params)
        with LikeATpu():
            for _ in range(40):
                state = update(grads, state, params)[1]
        basis, factor = (state["params"]["w"][f"left_{x}"][0].double() for x in ("basis", "factor"))
        turned = basis.T @ factor @ basis
        return (turned.triu(1) / turned.diag().outer(turned.diag()).sqrt()).abs().max()

    assert largest_correlation(captured(function, params)) < 3e-3
    assert largest_correlation(function.update) > 0.03  # what it would be without the parts
