import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.optim import lr_scheduler as stock

from examples.gpt import GPT
from static_optim import AdamW, Hybrid, Muon, Sinkhorn, schedules


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(12, 4)
        self.hidden = nn.Linear(4, 6)
        self.out = nn.Linear(6, 12, bias=False)


def give_gradients(model, step):
    generator = torch.Generator().manual_seed(step)
    for param in model.parameters():
        param.grad = torch.randn(param.shape, generator=generator)


def run(model, steppers, steps=range(4)):
    """Call each of `steppers` once a step, and return all the weights as one vector."""
    for step in steps:
        give_gradients(model, step)
        for stepper in steppers:
            stepper()
    return nn.utils.parameters_to_vector(model.parameters())


def apart(model, lr=1e-2):
    """The three optimizers that Hybrid stands for."""
    return [
        Sinkhorn([model.table.weight, model.out.weight], lr),
        Muon([model.hidden.weight], lr, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        AdamW([model.hidden.bias], lr, weight_decay=0.0),
    ]


def algorithms(model, **arguments):
    return {route.parameter: route.algorithm for route in Hybrid(model, **arguments).routing()}


def with_algorithm(algorithm, model, **arguments):
    return {name for name, got in algorithms(model, **arguments).items() if got == algorithm}


def from_model(model):
    return Hybrid(model, 1e-2)


def from_parameters(model):
    optimizer = Hybrid(model.parameters(), 1e-2)
    optimizer.attach(model)
    return optimizer


def from_named_groups(model):
    groups = [
        {"params": [model.table.weight, model.out.weight], "algorithm": "Sinkhorn"},
        {"params": model.hidden.weight, "algorithm": "muon"},
        {"params": [model.hidden.bias]},
    ]
    return Hybrid(groups, 1e-2)


each_form = pytest.mark.parametrize("build", [from_model, from_parameters, from_named_groups])


# Stepping


@each_form
def test_equals_the_three_optimizers_apart(build):
    model, reference = Tiny(), Tiny()
    expected = run(reference, [optimizer.step for optimizer in apart(reference)])
    assert torch.equal(run(model, [build(model).step]), expected)


@each_form
def test_each_parameter_has_its_own_algorithms_state(build):
    model = Tiny()
    state = build(model).state
    assert state[model.table.weight].keys() == {"step", "momentum_buffer"}
    assert state[model.hidden.weight].keys() == {"step", "momentum_buffer"}
    assert state[model.hidden.bias].keys() == {"step", "exp_avg", "exp_avg_sq"}


def test_arguments_reach_one_algorithm_only():
    model = Tiny()
    optimizer = Hybrid(
        model, 0.5, 0.2, sinkhorn={"steps": 3}, muon={"lr": 0.25}, adamw={"eps": 0.1}, maximize=True
    )
    sinkhorn, muon, adamw = optimizer.param_groups
    assert (sinkhorn["lr"], sinkhorn["steps"], sinkhorn["weight_decay"]) == (0.5, 3, 0)
    assert (muon["lr"], muon["eps"], muon["weight_decay"]) == (0.25, 1e-7, 0.2)
    assert (adamw["lr"], adamw["eps"], adamw["weight_decay"]) == (0.5, 0.1, 0)
    assert all(group["maximize"] for group in optimizer.param_groups)


def test_clips_by_the_norm_of_all_three():
    model, reference = Tiny(), Tiny()
    steps = [optimizer.step for optimizer in apart(reference)]
    expected = run(reference, [lambda: nn.utils.clip_grad_norm_(reference.parameters(), 1), *steps])
    torch.testing.assert_close(run(model, [Hybrid(model, 1e-2, max_grad_norm=1).step]), expected)


SCHEDULERS = {
    "OneCycleLR": lambda optimizer: stock.OneCycleLR(optimizer, 0.1, total_steps=8),
    "CyclicLR": lambda optimizer: stock.CyclicLR(optimizer, 0.01, 0.1, step_size_up=2),
    "CosineAnnealingLR": lambda optimizer: stock.CosineAnnealingLR(optimizer, 8),
    "SequentialLR": lambda optimizer: stock.SequentialLR(
        optimizer, [stock.LinearLR(optimizer), stock.ExponentialLR(optimizer, 0.5)], [2]
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
def test_one_scheduler_acts_as_three_and_compiles_once(schedule):
    model, reference = Tiny(), Tiny()
    three = apart(reference)
    expected = run(reference, [each.step for each in (*three, *map(schedule, three))])

    optimizer = Hybrid(model.parameters(), 1e-2)
    scheduler = schedule(optimizer)  # before attach, as in ModelZoo
    optimizer.attach(model)
    counter = CompileCounter()
    step = torch.compile(optimizer.step, backend=counter, fullgraph=True)
    torch.testing.assert_close(run(model, [step, scheduler.step]), expected)
    assert counter.frame_count == 1


def test_a_weight_decay_schedule_passes_over_sinkhorn():
    model = Tiny()
    optimizer = Hybrid(model)
    scheduler = schedules.Scheduler(optimizer, weight_decay=lambda step: step / 8)
    run(model, [optimizer.step, scheduler.step])
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0, 0.5, 0.5]


# Attaching


def test_attach_keeps_the_groups_with_their_tags_and_settings():
    model = Tiny()
    matrices = [model.table.weight, model.hidden.weight, model.out.weight]
    optimizer = Hybrid(
        [
            {"params": matrices, "tags": {"decay"}, "lr": 0.5, "weight_decay": 0.3},
            {"params": [], "tags": {"empty"}},
            {"params": [model.hidden.bias], "tags": {"bias"}, "weight_decay": 0.01},
        ]
    )
    before = list(map(id, optimizer.param_groups))
    optimizer.attach(model, keep_empty_groups=True)
    optimizer.attach(model)
    assert list(map(id, optimizer.param_groups)) == before
    settings = {
        name: (group["algorithm"], group["tags"], group["lr"], group["weight_decay"])
        for group in optimizer.param_groups
        for name in group["param_names"]
    }
    assert settings == {
        "table.weight": ("sinkhorn", {"decay"}, 0.5, 0.0),
        "out.weight": ("sinkhorn", {"decay"}, 0.5, 0.0),
        "hidden.weight": ("muon", {"decay"}, 0.5, 0.3),
        "hidden.bias": ("adamw", {"bias"}, 1e-3, 0.01),
    }


def test_a_group_added_later_is_routed_and_the_others_keep_their_state():
    model = Tiny()
    optimizer = Hybrid(model)
    run(model, [optimizer.step])
    momentum = optimizer.state[model.hidden.weight]["momentum_buffer"].clone()
    model.extra = nn.Linear(4, 4)
    optimizer.add_param_group({"params": model.extra.parameters()})
    optimizer.attach(model)
    routes = {route.parameter: route.algorithm for route in optimizer.routing()}
    assert (routes["extra.weight"], routes["extra.bias"]) == ("muon", "adamw")
    assert torch.equal(optimizer.state[model.hidden.weight]["momentum_buffer"], momentum)


def test_stages_keep_their_names_and_may_lack_what_a_setting_names():
    def names(stages):
        optimizer = Hybrid(stages, routing={"absent.*": "adamw"}, rates={"head": 0.1})
        return [route.parameter for route in optimizer.routing()]

    def stage(name):
        return nn.ModuleDict({name: nn.Linear(4, 6, bias=False)})

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert names([stage("up"), stage("down")]) == ["up.weight", "down.weight"]
        assert names([stage("up"), stage("up")]) == ["0.up.weight", "1.up.weight"]


def test_a_linear_layer_with_a_stack_of_weights_is_a_kind():
    model = [nn.Linear(4, 6, bias=False)]
    model[0].weight = nn.Parameter(torch.ones(2, 6, 4))
    (route,) = Hybrid(model).routing()
    assert route.algorithm == "adamw" and "'stacked_linears'" in route.reason
    (group,) = Hybrid(model, routing={"stacked_linears": "muon"}).param_groups
    assert (group["algorithm"], group["stacked"]) == ("muon", True)


def test_a_step_before_attach_says_what_to_do():
    model = Tiny()
    optimizer = Hybrid(model.parameters())
    with pytest.raises(RuntimeError, match=r"attach\(model\)"):
        run(model, [optimizer.step])
    with pytest.raises(RuntimeError, match=r"attach\(model\)"):
        torch.compile(optimizer.step, backend="eager", fullgraph=True)()
    assert torch.equal(run(model, []), run(Tiny(), []))


def test_attaching_the_wrong_model_changes_nothing():
    model = Tiny()
    optimizer = Hybrid(model.parameters(), 1e-2)
    with pytest.raises(ValueError, match="the model lacks parameters"):
        optimizer.attach(Tiny())
    optimizer.attach(model)
    reference = Tiny()
    assert torch.equal(run(model, [optimizer.step]), run(reference, [from_model(reference).step]))


# Saving


@each_form
def test_resumes_exactly_under_one_cycle(build):
    def start():
        model = Tiny()
        optimizer = build(model)
        return model, optimizer, SCHEDULERS["OneCycleLR"](optimizer)

    first, second, file = start(), start(), io.BytesIO()
    run(first[0], [first[1].step, first[2].step], range(3))
    torch.save([part.state_dict() for part in first], file)
    file.seek(0)
    for part, saved in zip(second, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(saved)
    ends = [run(model, [o.step, s.step], range(3, 6)) for model, o, s in (first, second)]
    assert torch.equal(*ends)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_made_before_attach_works(clone):
    original, reference = Tiny(), Tiny()
    model, optimizer = clone((original, Hybrid(original.parameters(), 1e-2)))
    optimizer.attach(model)
    assert torch.equal(run(model, [optimizer.step]), run(reference, [from_model(reference).step]))


def test_a_checkpoint_with_another_routing_is_refused():
    saved = Hybrid(Tiny(), routing={"hidden.weight": "adamw"}).state_dict()
    with pytest.raises(ValueError, match="saved by AdamW, not Muon"):
        Hybrid(Tiny()).load_state_dict(saved)


# Routing


@pytest.mark.parametrize("tied", [False, True])
def test_routes_the_examples_gpt(tied):
    model = GPT(context=8, width=8, depth=1, heads=2)
    if tied:
        model.head.weight = model.token_embedding.weight
    tables = {"token_embedding.weight", "position_embedding.weight"}
    assert with_algorithm("sinkhorn", model) == tables | (set() if tied else {"head.weight"})
    layers = ("qkv", "attention_out", "mlp_in", "mlp_out")
    assert with_algorithm("muon", model) == {f"blocks.0.{layer}.weight" for layer in layers}


def test_a_weight_tied_to_an_embedding_is_an_embedding_whichever_comes_first():
    model = nn.ModuleDict(dict(a=nn.Linear(4, 9), b=nn.Embedding(9, 4), head=nn.Linear(4, 2)))
    model.a.weight = model.b.weight
    assert algorithms(model)["a.weight"] == "sinkhorn"
    assert algorithms(model, routing={"b.*": "adamw"})["a.weight"] == "adamw"


@pytest.mark.parametrize(
    ("layers", "head"),
    [
        (lambda: dict(lm_head=nn.Linear(4, 4), other=nn.Linear(4, 3)), {"lm_head.weight"}),
        (lambda: dict(a=nn.Linear(4, 9), b=nn.Linear(4, 3), c=nn.Embedding(9, 4)), {"a.weight"}),
        (lambda: dict(a=nn.Linear(4, 9), b=nn.Linear(9, 3)), {"b.weight"}),
        (lambda: dict(a=nn.Linear(4, 9), pooler=nn.Linear(9, 9)), set()),
        (lambda: dict(blocks=nn.Sequential(nn.ModuleDict(dict(output=nn.Linear(9, 4))))), set()),
    ],
    ids=["by name", "by vocabulary", "by being last", "not a square", "not in a block"],
)
def test_finds_the_head(layers, head):
    assert with_algorithm("sinkhorn", nn.ModuleDict(layers())) - {"c.weight"} == head


def many_shapes():
    shapes = dict(cls_token=(1, 1, 4), pos_embed=(5, 4), experts=(3, 6, 4), experts_bias=(3, 6))
    model = nn.ParameterDict({name: torch.ones(shape) for name, shape in shapes.items()})
    model.cube = nn.Parameter(torch.ones(2, 3, 4))
    model.conv1 = nn.Conv1d(3, 6, 4, bias=False)
    model.conv2 = nn.Conv2d(3, 6, 2, bias=False)
    model.depthwise = nn.Conv1d(4, 4, 3, groups=4, bias=False)
    model.norm = nn.LayerNorm((3, 4))
    model.attention = nn.MultiheadAttention(4, 2, bias=False)
    return model


def test_routes_other_shapes():
    attention = {"attention.in_proj_weight", "attention.out_proj.weight"}
    expected = {"experts", "conv1.weight", "conv2.weight"} | attention
    assert with_algorithm("muon", many_shapes()) == expected
    assert with_algorithm("sinkhorn", many_shapes()) == set()


@pytest.mark.parametrize("build", [from_model, from_parameters])
def test_tells_experts_from_a_convolution(build):
    model = many_shapes()
    groups = build(model).param_groups
    group_of = {name: group for group in groups for name in group["param_names"]}
    assert (group_of["experts"]["stacked"], group_of["conv1.weight"]["stacked"]) == (True, False)
    decays = [group_of[name]["weight_decay"] for name in ("pos_embed", "experts_bias")]
    assert decays == [0.1, 0.0]


def test_the_first_matching_override_wins_and_is_printed():
    optimizer = Hybrid(Tiny(), routing={"out.weight": "muon", "*.weight": "adamw"})
    assert str(optimizer.routing()).splitlines() == [
        "parameter      shape    algorithm  group  reason",
        "out.weight     (12, 6)  muon       0      matches 'out.weight'",
        "table.weight   (12, 4)  adamw      1      matches '*.weight'",
        "hidden.weight  (6, 4)   adamw      1      matches '*.weight'",
        "hidden.bias    (6,)     adamw      2      bias or gain",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(routing={"nothing*": "muon"}), r"'nothing\*' matches no parameter"),
        (dict(routing={"*": "tiger"}), "algorithm must be one of"),
        (dict(routing={"hidden.*": "muon"}), "Muon cannot update parameter 'hidden.bias'"),
        (dict(lr=-1), "lr must be"),
        (dict(sinkhorn={"steps": 2}), "steps must be odd"),
        (dict(adamw={"max_grad_norm": 1.0}), "concern the whole optimizer"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        Hybrid(Tiny(), **arguments)


def test_bad_groups_are_refused_whole():
    model = Tiny()
    optimizer = Hybrid(model)
    matrix = nn.Parameter(torch.ones(2, 2))
    for group, message in [
        ({"params": [matrix], "betas": (2, 2)}, "betas"),
        ({"params": [matrix], "algorithm": "tiger"}, "algorithm must be one of"),
        ({"params": [matrix], "algorithm": "sinkhorn", "weight_decay": 0.1}, "weight_decay"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.add_param_group(group)
    with pytest.raises(ValueError, match="keeps its algorithm"):
        optimizer.param_groups[0]["algorithm"] = "muon"
    assert [group["algorithm"] for group in optimizer.param_groups] == ["sinkhorn", "muon", "adamw"]
    run(model, [optimizer.step])


class TopKExpertsSparseLinear(nn.Module):
    """Shaped as ModelZoo's is: (out, experts, in)."""

    def __init__(self):
        super().__init__()
        self.expert_weights = nn.Parameter(torch.zeros(12, 3, 8))


@pytest.mark.parametrize("build", [from_model, from_parameters])
def test_fused_experts_are_orthogonalised_one_by_one(build):
    model, apart = TopKExpertsSparseLinear(), [nn.Parameter(torch.zeros(12, 8)) for _ in range(3)]
    run(model, [build(model).step], steps=[0])
    for expert, grad in zip(apart, model.expert_weights.grad.unbind(1), strict=True):
        expert.grad = grad
    Muon(apart, 1e-2, adjust_lr_fn="match_rms_adamw").step()
    torch.testing.assert_close(model.expert_weights, torch.stack(apart, dim=1))
