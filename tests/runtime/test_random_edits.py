"""Random edits between steps, made alike to our optimizer and to a reference."""

import copy
import math

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from torch.nn.utils import clip_grad_norm_

import static_optim
from static_optim.backends import sliced
from tests.support import DEVICE, parameters, random_tensors, runner_names

SHAPES = [(4, 3)] * 3 + [(3, 5)]  # equal shapes can swap state without an error
# Enough for a CPU to pack the small ones, and to take the last in slices
MANY = [*SHAPES, *[(4, 3)] * 18, (2, sliced.SLICE // 16)]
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
    def __init__(self, algorithm, shapes, **settings):
        self.params = parameters(shapes)
        self.model = torch.nn.ParameterList(self.params)
        self.given = [{"params": self.params[:2]}, {"params": self.params[2:], "lr": 0.03}]
        self.optimizer = algorithm(self.given, lr=0.05, **settings)
        self.outside, self.groups_outside = [], []
        self.kept = self.optimizer.state_dict(), self.layout()

    def layout(self):
        places = {param: index for index, param in enumerate(self.params)}
        return [[places[p] for p in group["params"]] for group in self.optimizer.param_groups]

    def group(self, index):
        return self.optimizer.param_groups[index % len(self.optimizer.param_groups)]


class Edits(RuleBasedStateMachine):
    def __init__(self, name, paths):
        super().__init__()
        algorithm, self.paths, self.seed = getattr(static_optim, name), paths, 0
        backend = "triton" if "triton" in paths else "auto" if "many" in paths else "plain"
        self.shapes, self.clip, self.held = MANY if "many" in paths else SHAPES, None, []
        self.ours = Side(algorithm, self.shapes, backend=backend, **CASES[name])
        self.ours.optimizer.follow(self.ours.model)
        if hasattr(torch.optim, name):
            self.reference = Side(getattr(torch.optim, name), self.shapes, **CASES[name])
        else:
            self.reference = Side(algorithm, self.shapes, backend="plain", **CASES[name])
        self.kept_clip = None
        self.sides = self.ours, self.reference
        self.compiled = torch.compile(self.ours.optimizer.step, backend="eager", fullgraph=True)

    def step(self, idle=None, by_group=False):
        """Every edit ends with one, or most would be undone before they had any effect."""
        self.seed += 1
        compiled = self.paths[self.seed % len(self.paths)] == "compiled"
        for side in self.sides:
            optimizer, grads = side.optimizer, random_tensors(self.shapes, self.seed)
            for index, param in enumerate(side.params):
                param.grad = None if index == idle else grads[index]
            step = self.compiled if compiled and side is self.ours else optimizer.step
            groups = optimizer.param_groups
            for shown in [[group] for group in groups] if by_group else [groups]:
                optimizer.param_groups = shown
                if side is self.reference and self.clip is not None:
                    clip_grad_norm_([p for group in shown for p in group["params"]], self.clip)
                step()
            optimizer.param_groups = groups
        torch.testing.assert_close(self.ours.params, self.reference.params, rtol=1e-4, atol=1e-5)
        for index, key, tensor, held, address in self.held:
            if self.ours.optimizer.state.get(self.ours.params[index], {}).get(key) is tensor:
                assert tensor.data_ptr() == held.data_ptr() == address

    @rule(limit=st.sampled_from([None, 0.5, 2.0, math.inf]))
    def set_the_clip(self, limit):
        self.clip = limit
        for group in (*self.ours.optimizer.param_groups, *self.ours.groups_outside):
            group["max_grad_norm"] = limit
        self.step()

    @rule(index=anywhere, supplies=st.booleans())
    def take_hold_of_state(self, index, supplies):
        """By supplying a tensor, or by keeping a view of one."""
        state = self.ours.optimizer.state.get(self.ours.params[index % 4], {})
        for key in [key for key in state if state[key].numel() > 1][:1]:
            if supplies:
                state[key] = state[key].clone()
            held = state[key] if supplies else state[key].view(-1)
            self.held.append((index % 4, key, state[key], held, held.data_ptr()))
        self.step()

    @precondition(lambda self: not (self.ours.outside or self.ours.groups_outside))
    @rule(index=anywhere)
    def let_the_model_replace_a_weight(self, index):
        ours, index = self.ours, index % 4
        ours.model[index] = ours.params[index] = torch.nn.Parameter(ours.params[index].data.clone())
        self.step()

    @precondition(lambda self: not (self.ours.outside or self.ours.groups_outside))
    @rule()
    def be_refused_a_load(self):
        saved = copy.deepcopy(self.ours.optimizer.state_dict())
        for group, lr in zip(saved["param_groups"], (0.5, -1.0), strict=True):
            group["lr"] = lr
        with pytest.raises(ValueError, match="lr must"):
            self.ours.optimizer.load_state_dict(saved)
        self.step()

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
        self.kept_clip = self.clip

    @precondition(lambda self: self.ours.kept[1] == self.ours.layout())
    @rule()
    def load(self):
        for side in self.sides:
            side.optimizer.load_state_dict(copy.deepcopy(side.kept[0]))
        self.clip = self.kept_clip
        ours, theirs = (side.optimizer.state.get("theirs") for side in self.sides)
        assert ours == theirs
        self.step()


RUNS = [
    *((name, ["eager"], 25) for name in CASES),
    *((name, ["many"], 4) for name in ("AdamW", "SGD", "NAdam", "Lamb")),
    ("AdamW", ["many", "compiled"], 2),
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


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has the kernels instead")
def test_many_tensors_are_packed_and_sliced():
    machine = Edits("AdamW", ["many"])
    machine.step()
    assert runner_names(machine.ours.optimizer) >= {"PackedRunner", "SlicedRunner"}
