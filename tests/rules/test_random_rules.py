"""Every backend means what the rule means. tests/distributed does the same on shards."""

import pytest
import torch

from static_optim.backends import sliced
from static_optim.backends.packed import program_for_a_pack
from static_optim.program.graph import Kind
from static_optim.program.tracing import trace
from static_optim_backends.cuda.operators import OPERATORS
from tests.rules.random_rules import COUNT, RATE, random_rule
from tests.support import DEVICE, compile_counted, runner_names

RUNNERS = {
    "plain": "PlainRunner",
    "lists": "ListRunner",
    "slices": "SlicedRunner",
    "packs": "PackedRunner",
    "triton": "FusedRunner",
}


def states_after_a_step(rule, path):
    device = "cpu" if path in ("lists", "slices", "packs") else DEVICE
    params = [torch.nn.Parameter(weight.to(device, copy=True)) for weight, _ in rule.examples]
    for param, (_, grad) in zip(params, rule.examples, strict=True):
        param.grad = grad.to(device)
    backend = path if path in ("plain", "triton") else "auto"
    optimizer = rule.algorithm(params, lr=RATE, backend=backend, packed=path == "packs")
    if path == "compiled":
        compile_counted(optimizer.step, "eager")[0]()
    else:
        stacks = path != "packs" or program_for_a_pack(optimizer._engine.prepare()[0].slots[0])
        assert runner_names(optimizer) == {RUNNERS[path if stacks else "lists"]}, optimizer.paths()
        optimizer.step()
    return [optimizer.state[param] for param in params]


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*degrees of freedom")
@pytest.mark.parametrize(
    ("path", "index"),
    [
        *((path, index) for path in ("lists", "packs", "triton") for index in range(COUNT)),
        *(("slices", index) for index in range(0, COUNT, 2)),  # the pointwise ones
        *(("compiled", index) for index in range(4)),  # which runs the code of the lists
    ],
)
def test_a_backend_agrees_with_the_plain_path(path, index, monkeypatch):
    rule = random_rule(index)
    expected = states_after_a_step(rule, "plain")
    if path == "slices":
        monkeypatch.setattr(sliced, "SLICE", 16)
    for pair in zip(states_after_a_step(rule, path), expected, strict=True):
        rule.assert_same_results(*pair)


def test_the_rules_use_every_operator():
    used = set()
    for rule in map(random_rule, range(COUNT)):
        optimizer = rule.algorithm([torch.nn.Parameter(rule.examples[0][0].clone())])
        nodes = trace(optimizer._engine.prepare()[0].slots[0]).of_kind(Kind.POINTWISE)
        used |= {node.op.overloadpacket.__name__ for node in nodes}
    assert OPERATORS.keys() - used <= {
        "expand",
        "nearest_bfloat16",
        "rough_reciprocal",
        "rough_sqrt",
    }
