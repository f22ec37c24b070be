"""Random edits between steps, made alike to our optimizer and to a reference."""

import copy

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import static_optim
from tests.support import DEVICE, parameters, random_tensors

SHAPES = [(4, 3)] * 3 + [(3, 5)]  # equal shapes can swap state without an error
CASES = {
    "AdamW": dict(amsgrad=True),
    "SGD": dict(momentum=0.5, dampening=0.3, weight_decay=0.1),
    "ASGD": dict(lambd=0.1, t0=1),
    "NAdam": {},
    "Adafactor": {},
    "Lamb": dict(weight_decay=0.1),
    "SophiaG": dict(bs=4, hessian_interval=2),
}
anywhere = st.integers(0, 11)


class Side:
    def __init__(self, algorithm, **settings):
        self.params = parameters(SHAPES)
        self.given = [{"params": self.params[:2]}, {"params": self.params[2:], "lr": 0.03}]
        self.optimizer = algorithm(self.given, lr=0.05, **settings)
        self.outside, self.groups_outside = [], []
        self.kept = self.optimizer.state_dict(), self.layout()

    def layout(self):
        return [[id(param) for param in group["params"]] for group in self.optimizer.param_groups]

    def group(self, index):
        return self.optimizer.param_groups[index % len(self.optimizer.param_groups)]


class Edits(RuleBasedStateMachine):
    def __init__(self, name, paths):
        super().__init__()
        algorithm, self.paths, self.seed = getattr(static_optim, name), paths, 0
        backend = "triton" if "triton" in paths else "plain"
        self.ours = Side(algorithm, backend=backend, **CASES[name])
        if hasattr(torch.optim, name):
            self.reference = Side(getattr(torch.optim, name), **CASES[name])
        else:
            self.reference = Side(algorithm, backend="plain", **CASES[name])
        self.sides = self.ours, self.reference
        self.compiled = torch.compile(self.ours.optimizer.step, backend="eager", fullgraph=True)

    def step(self, idle=None, by_group=False):
        """Every edit ends with one, or most would be undone before they had any effect."""
        self.seed += 1
        compiled = self.paths[self.seed % len(self.paths)] == "compiled"
        for side in self.sides:
            optimizer, grads = side.optimizer, random_tensors(SHAPES, self.seed)
            for index, param in enumerate(side.params):
                param.grad = None if index == idle else grads[index]
            step = self.compiled if compiled and side is self.ours else optimizer.step
            groups = optimizer.param_groups
            for shown in [[group] for group in groups] if by_group else [groups]:
                optimizer.param_groups = shown
                step()
            optimizer.param_groups = groups
        torch.testing.assert_close(self.ours.params, self.reference.params, rtol=1e-4, atol=1e-5)

    @rule(idle=anywhere, by_group=st.booleans())
    def train(self, idle, by_group):
        self.step(idle, by_group)

    @rule(
        index=anywhere,
        key=st.sampled_from(["lr", "weight_decay"]),
        value=st.sampled_from([0.0, 0.02]),
    )
    def set_a_number(self, index, key, value):
        for side in self.sides:
            side.group(index)[key] = value
        self.step()

    @rule(index=anywhere)
    def flip_a_flag(self, index):
        for side in self.sides:
            side.group(index)["maximize"] = not side.group(index)["maximize"]
        self.step()

    @precondition(lambda self: "dampening" in self.ours.group(0))
    @rule(index=anywhere)
    def switch_momentum(self, index):
        for side in self.sides:
            side.group(index)["momentum"] = 0.5 - side.group(index)["momentum"]
        self.step()

    @rule(index=anywhere)
    def reorder(self, index):
        for side in self.sides:
            side.group(index)["params"].reverse()
            side.optimizer.param_groups.reverse()
        self.step()

    @rule(index=anywhere)
    def take_out_or_put_back_a_parameter(self, index):
        for side in self.sides:
            params = side.group(index)["params"]
            if side.outside:
                params.insert(0, side.outside.pop())
            elif params:
                side.outside.append(params.pop())
        self.step()

    @rule(as_a_copy=st.booleans())
    def take_out_or_put_back_a_group(self, as_a_copy):
        for side in self.sides:
            if side.groups_outside:
                group = side.groups_outside.pop()
                side.optimizer.param_groups.append({**group} if as_a_copy else group)
            else:
                side.groups_outside.append(side.optimizer.param_groups.pop())
        self.step()

    @rule(index=anywhere, whole=st.booleans())
    def reset_state(self, index, whole):
        if not self.reference.optimizer.state.get(self.reference.params[index % 4]):
            return
        for side in self.sides:
            param, state = side.params[index % 4], side.optimizer.state
            if whole:
                del state[param]
            else:
                state[param].update({k: v / 2 for k, v in state[param].items() if v.numel() > 1})
        self.step()

    @rule(index=anywhere)
    def overwrite_a_weight(self, index):
        for side in self.sides:
            side.params[index % 4].data = side.params[index % 4].detach() * 0.5
        self.step()

    @rule(index=anywhere)
    def keep_a_foreign_key(self, index):
        for side in self.sides:
            side.group(index)["theirs"] = side.optimizer.defaults["theirs"] = self.seed
            side.optimizer.state["theirs"] = self.seed
        self.step()

    @precondition(lambda self: not (self.ours.outside or self.ours.groups_outside))
    @rule()
    def save(self):
        for side in self.sides:
            side.kept = copy.deepcopy(side.optimizer.state_dict()), side.layout()

    @precondition(lambda self: self.ours.kept[1] == self.ours.layout())
    @rule()
    def load(self):
        for side in self.sides:
            side.optimizer.load_state_dict(copy.deepcopy(side.kept[0]))
        ours, theirs = (side.optimizer.state.get("theirs") for side in self.sides)
        assert ours == theirs
        self.step()


RUNS = [
    *((name, ["eager"], 25) for name in CASES),
    *((name, ["triton"], 4) for name in ("AdamW", "SGD", "Lamb", "Adafactor")),
    *((name, ["compiled"], 3) for name in ("AdamW", "SophiaG")),
    *((name, ["triton", "compiled"], 3) for name in ("SGD", "Lamb")),
]


@pytest.mark.filterwarnings("ignore:No parameter has a gradient")
@pytest.mark.parametrize(("name", "paths", "examples"), RUNS, ids=lambda value: str(value))
def test_any_sequence_of_edits_gives_the_references_weights(name, paths, examples):
    plan = settings(
        max_examples=examples * (2 if DEVICE == "cuda" and "compiled" not in paths else 1),
        stateful_step_count=12,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    with torch._dynamo.config.patch(cache_size_limit=64):  # most of these edits need a new graph
        run_state_machine_as_test(lambda: Edits(name, paths), settings=plan)
