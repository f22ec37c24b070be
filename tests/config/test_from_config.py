import copy
import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import static_optim
from static_optim import from_config
from static_optim.config import ConfigError, ConfigWarning
from tests.support import MATRICES_ONLY

pytestmark = pytest.mark.filterwarnings("error::static_optim.config.ConfigWarning")

EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "configs").glob("*.yaml"))
OPTIMIZERS = [
    name
    for name in static_optim.__all__
    if static_optim.Optimizer in getattr(getattr(static_optim, name), "__mro__", ())[1:]
]
CONSTANT = {"ConstantLR": {"learning_rate": 0.5}}
RAMP = {"initial_learning_rate": 0.0, "end_learning_rate": 1.0, "total_iters": 4}


class Model(nn.Module):
    def __init__(self, vectors=True):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(8, 4)
        self.decoder = nn.ModuleDict({"linear": nn.Linear(4, 4, bias=vectors)})
        self.norm = nn.RMSNorm(4, elementwise_affine=vectors)
        self.head = nn.Linear(4, 8, bias=False)

    def forward(self):
        logits = self.head(self.norm(self.decoder["linear"](self.embedding(torch.arange(8)))))
        return nn.functional.cross_entropy(logits, torch.arange(8).flip(0))


def setting(optimizer, model, key):
    """Each parameter's value of a group setting, by name."""
    values = {p: group.get(key) for group in optimizer.param_groups for p in group["params"]}
    return {name: values[p] for name, p in model.named_parameters() if p in values}


def rates(config, steps):
    optimizer, scheduler = from_config(config, Model())
    seen = []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    return seen


def train(model, optimizer, scheduler, steps, step=None):
    for _ in range(steps):
        optimizer.zero_grad()
        model().backward()
        (step or optimizer.step)()
        scheduler.step()


BLOCKS = {"optimizer": {"SGD": {"momentum": 0.9}}, "schedulers": [CONSTANT]}
INIT = {**BLOCKS, "model": {"name": "gpt2"}, "seed": 1}


@pytest.mark.parametrize(
    "config",
    [
        BLOCKS,
        {"init": INIT},
        {"trainer": {"init": INIT, "fit": {}}},
        {"trainer": [{"trainer": {"init": INIT}}]},
        {"data": {}, "retriever": {"trainer": {"init": INIT}}},
        {
            "optimizer": {"sgd": {"momentum": "0.9"}},
            "schedulers": {"constantlr": CONSTANT["ConstantLR"]},
        },
        {"optimizer": {"SGD": {"momentum": 0.9, "learning_rate": 0.5}}, "schedulers": None},
        {"SGD": {"momentum": 0.9, "lr": "5e-1"}},
        {"optimizer_type": "sgd", "momentum": 0.9, "learning_rate": 0.5},
        {
            "runconfig": {"max_steps": 10},
            "optimizer": {
                "optimizer_type": "SGD",
                "momentum": 0.9,
                "loss_scaling_factor": "dynamic",
            }
            | {"learning_rate": {"scheduler": "Constant", "learning_rate": 0.5}},
        },
    ],
)
def test_every_layout_gives_the_same_optimizer(config):
    untouched = copy.deepcopy(config)
    optimizer, scheduler = from_config(config, Model())
    scheduler.step()
    assert type(optimizer) is static_optim.SGD
    assert [(g["lr"], g["momentum"]) for g in optimizer.param_groups] == [(0.5, 0.9)] * 2
    assert config == untouched


def test_phase_picks_one_of_several_trainers():
    second = {"optimizer": {"Lion": {"lr": 0.1}}}
    config = {"trainer": [{"trainer": {"init": INIT}}, {"trainer": {"init": second}}]}
    assert type(from_config(config, Model(), phase=1)[0]) is static_optim.Lion
    for phase, message in [(None, "2 trainers; choose one with phase"), (2, "no phase 2")]:
        with pytest.raises(ConfigError, match=message):
            from_config(config, Model(), phase=phase)


def test_cerebras_names_take_its_defaults_and_static_names_take_ours():
    def settings(name):
        group = from_config({name: {"lr": 0.1}}, Model())[0].param_groups[0]
        return group["eps"], group["weight_decay"], group["eps_before_correction"]

    assert settings("AdamW") == (1e-6, 0.0, True)
    assert settings("StaticAdamW") == (1e-8, 0.01, False)


@pytest.mark.filterwarnings("ignore:.*[Hh]essian")
@pytest.mark.parametrize("prefix", ["", "Static"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_trains_from_a_config(name, prefix):
    model = Model(vectors=name not in MATRICES_ONLY)
    arguments = {"lr": 1e-2, **({"bs": 8} if name == "SophiaG" else {})}
    optimizer, scheduler = from_config({prefix + name: arguments}, model)
    before = model().item()
    train(model, optimizer, scheduler, 3)
    assert type(optimizer) is getattr(static_optim, name)
    assert model().item() < before


def test_options_of_the_library_can_be_set():
    config = {"Lion": {"lr": 0.1, "state_dtype": "bfloat16", "skip_nonfinite": True}}
    options = from_config(config, Model())[0].options
    assert (options.state_dtype, options.skip_nonfinite) == (torch.bfloat16, True)


def test_hybrid_takes_nested_settings_and_keeps_decay_off_sinkhorn():
    arguments = {"lr": 0.1, "adamw": {"eps": "1e-5"}, "routing": {"head.*": "adamw"}}
    model = Model()
    config = {"optimizer": {"Hybrid": arguments}, "schedulers": {"ConstantWD": {"val": 0.3}}}
    optimizer, scheduler = from_config(config, model)
    train(model, optimizer, scheduler, 1)
    routes = ["sinkhorn", "muon", "adamw", "adamw", "adamw"]
    assert list(setting(optimizer, model, "algorithm").values()) == routes
    assert list(setting(optimizer, model, "weight_decay").values()) == [0, 0.3, 0.3, 0.3, 0.3]
    assert setting(optimizer, model, "eps")["head.weight"] == 1e-5


def test_biases_and_norms_do_not_decay_and_frozen_parameters_are_left_out():
    model = Model()
    model.head.requires_grad_(False)
    optimizer, _ = from_config({"AdamW": {"lr": 0.1, "weight_decay": 0.2}}, model)
    assert setting(optimizer, model, "weight_decay") == {
        "embedding.weight": 0.2,
        "decoder.linear.weight": 0.2,
        "decoder.linear.bias": 0.0,
        "norm.weight": 0.0,
    }


def test_tags_route_schedules_to_their_parameters():
    filters = [
        {"params": ["decoder.*", "head.weight"], "tag": "fast"},
        {"params": "linear.weight", "tag": "decayed"},
    ]
    schedulers = [
        {"SequentialLR": {"schedulers": [{"LinearLR": RAMP}], "param_group_tags": "fast"}},
        {"ConstantLR": {"learning_rate": 0.1, "param_group_tags": [None]}},
        {"ConstantWD": {"val": 0.3, "param_group_tags": ["decayed"]}},
    ]
    model = Model()
    config = {"optimizer": {"AdamW": {"params": filters}}, "schedulers": schedulers}
    optimizer, scheduler = from_config(config, model)
    scheduler.step()
    assert list(setting(optimizer, model, "lr").values()) == [0.1, 0.25, 0.25, 0.1, 0.25]
    assert list(setting(optimizer, model, "weight_decay").values()) == [0, 0.3, 0, 0, 0]


def test_adjust_learning_rate_scales_the_default_groups():
    model = Model()
    arguments = {"adjust_learning_rate": {"decoder_kernel": 0.5, "embedding": "2"}}
    optimizer, _ = from_config({"optimizer": {"AdamW": arguments}, "schedulers": CONSTANT}, model)
    assert list(setting(optimizer, model, "lr").values()) == [1.0, 0.25, 0.5, 0.5, 0.5]


def test_a_model_brings_its_own_adjustment_groups_and_scales():
    model = Model()
    mup = SimpleNamespace(param_filter_patterns=["embedding.*"], scale=4.0)
    model.lr_adjustment_groups = {"input": mup, "output": "head.*"}
    arguments = {"adjust_learning_rate": {"output": 0.5}}
    optimizer, _ = from_config({"optimizer": {"AdamW": arguments}, "schedulers": CONSTANT}, model)
    assert list(setting(optimizer, model, "lr").values()) == [2.0, 0.5, 0.5, 0.5, 0.25]


@pytest.mark.parametrize(
    "config",
    [
        {"optimizer": {"SGD": {"lr": 1}}, "precision": {"max_gradient_norm": 0.01}},
        {"optimizer": {"optimizer_type": "SGD", "learning_rate": 1, "max_gradient_norm": 0.01}},
    ],
)
def test_max_gradient_norm_clips(config):
    model = Model().double()
    before = nn.utils.parameters_to_vector(model.parameters())
    train(model, *from_config(config, model), 1)
    moved = nn.utils.parameters_to_vector(model.parameters()) - before
    assert moved.norm().item() == pytest.approx(0.01, rel=1e-4)


def test_legacy_lists_run_in_turn_or_chained():
    ramp = {"scheduler": "linear", **RAMP}
    halving = {"scheduler": "StepLR", "initial_learning_rate": 2, "step_size": 1, "gamma": 0.5}
    config = {"optimizer_type": "SGD", "learning_rate": [ramp, halving]}
    assert rates(config, 6) == [0, 0.25, 0.5, 0.75, 2, 1]
    ramp["main_scheduler"] = "chained"
    assert rates(config, 3) == [0, 0.125, 0.125]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_example_trains_in_one_graph_and_resumes(path, tmp_path):
    graphs = []
    model = Model()
    optimizer, scheduler = from_config(path, model)
    step = torch.compile(optimizer.step, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    before = model().item()
    train(model, optimizer, scheduler, 35, step)
    assert len(graphs) == 1
    assert model().item() < before

    torch.save([one.state_dict() for one in (model, optimizer, scheduler)], tmp_path / "run.pt")
    twin = Model()
    resumed = (twin, *from_config(path, twin))
    for one, saved in zip(resumed, torch.load(tmp_path / "run.pt", weights_only=True), strict=True):
        one.load_state_dict(saved)
    train(model, optimizer, scheduler, 3, step)
    train(*resumed, 3, torch.compile(resumed[1].step, fullgraph=True, backend="eager"))
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


def sgd(*schedulers, **arguments):
    return {"optimizer": {"SGD": {"lr": 0.1, **arguments}}, "schedulers": list(schedulers)}


def tagged(tag):
    return {"ConstantLR": {"learning_rate": 0.5, "param_group_tags": tag}}


def endless():
    block = {"ScalePerParamLR": {}}
    block["ScalePerParamLR"]["scheduler"] = block
    return block


BOTH_TAGS = [{"params": "*", "tag": "all"}, {"params": "head.*", "tag": "head"}]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"trainer": {"init": {"optimizer": {"AdamV": {}}}}},
            r"^trainer.init.optimizer.AdamV: unknown optimizer 'AdamV'.* 'Adam",
        ),
        (sgd(momentun=0.9), r"^optimizer.SGD.momentun: unknown key.* 'momentum'"),
        (sgd({"LinarLR": RAMP}), r"^schedulers\[0\].LinarLR: unknown scheduler.* 'LinearLR'"),
        (sgd({"LinearLR": RAMP | {"total_iter": 1}}), r"LinearLR.total_iter: .* 'total_iters'"),
        ({"optimizer": "SGD", "scheduler": CONSTANT}, r"^scheduler: .* 'schedulers'"),
        ({"optimiser": {"SGD": {}}}, r"^optimiser: .* 'optimizer'"),
        ({"trainer": {"init": INIT | {"precison": {}}}}, r"init.precison: .* 'precision'"),
        (
            sgd() | {"precision": {"max_grad_norm": 1}},
            r"precision.max_grad_norm: .* 'max_gradient_norm'",
        ),
        (sgd() | {"max_gradient_norm": 1}, "belongs under precision"),
        ({"trainer": {"init": INIT}, "precision": {}}, "belongs under trainer.init"),
        (sgd() | {"precision": {"max_gradient_norm": 0}}, "greater than 0"),
        (sgd() | {"precision": {"max_gradient_value": 1}}, "clip_grad_value_"),
        ({"trainer": {"init": {"seed": 1}}}, "^trainer.init: it has no 'optimizer'"),
        ({"optimizer": {"SGD": {}, "momentum": 0.9}}, "expected one optimizer name"),
        ({"optimizer": {"optimizer_type": None, "lr": 1}}, "or an 'optimizer_type'"),
        ({"optimizer": "???"}, r"unknown optimizer '\?\?\?'; expected \['ASGD'"),
        ([1, 2], "expected keys with values"),
        (sgd(Momentum=0.9, momentum=0.8), "duplicate key"),
        (sgd(learning_rate=0.2), "sets the same thing as optimizer.SGD.lr"),
        (sgd(momentum="0,9"), "SGD.momentum: expected a finite number.* '0,9'"),
        (sgd(momentum=True), "expected a finite number"),
        (sgd(momentum="1/2"), "expected a finite number"),
        (sgd(momentum=-1), "^optimizer.SGD: .*momentum must be"),
        (sgd(nesterov="maybe"), "expected true or false"),
        ({"AdamW": {"lr": 1, "betas": [0, 9, 0, 99]}}, "betas: expected a list of 2"),
        ({"SophiaG": {"lr": 1}}, "it needs 'bs'"),
        ({"Adafactor": {"lr": 1, "beta1": 0.9}}, "beta1: only None is supported"),
        (sgd({"LinearLR": RAMP | {"total_iters": 2.5}}), "total_iters: expected a whole number"),
        (sgd({"LinearLR": RAMP | {"end_learning_rate": -1}}), "end_learning_rate must be"),
        (sgd({"LinearLR": {}}), "it needs 'initial_learning_rate'"),
        (
            sgd({"SequentialLR": {"schedulers": [CONSTANT] * 2}}),
            r"\[0\].ConstantLR: it needs 'total_iters'",
        ),
        (
            sgd({"SequentialLR": {"schedulers": [{"LinearLR": RAMP}] * 2, "milestones": [3]}}),
            r"milestones: .* add up to \[4\]",
        ),
        (sgd({"SequentialWD": {"schedulers": [CONSTANT]}}), "inside a scheduler of weight_decay"),
        (sgd(CONSTANT, CONSTANT), r"^schedulers\[1\].* same groups as schedulers\[0\]"),
        (sgd(tagged("haed"), params=BOTH_TAGS), "no tag 'haed'; the nearest is 'head'"),
        (sgd(tagged("all"), tagged("head"), params=BOTH_TAGS), "different curves"),
        (
            sgd(params=[{"params": ["head.*", "*.haed.*"], "tag": "a"}]),
            r"^optimizer.SGD.params\[0\].params\[1\]: '\*.haed.\*' matches no",
        ),
        (sgd(CONSTANT, adjust_learning_rate={"embeding": 2}), "unknown group.* 'embedding'"),
        ({"optimizer": "Rprop", "schedulers": {"ConstantWD": {"val": 1}}}, "no weight_decay"),
        (sgd(endless()), "nested more than 32 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_config_names_the_place_and_the_cause(config, message):
    with pytest.raises(ConfigError, match=message):
        from_config(config, Model())


def test_an_adjustment_that_scales_nothing_is_an_error():
    with pytest.raises(
        ConfigError, match=r"adjust_learning_rate\.embedding: .* match no parameter"
    ):
        from_config(sgd(CONSTANT, adjust_learning_rate={"embedding": 2}), nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("config", "message", "lr"),
    [
        ({"Adam": {"lr": 0.3, "correct_bias": False}}, "Adam.correct_bias: ignored", 0.3),
        ({"optimizer": "AdamW"}, "have no lr", 1e-3),
        (sgd(adjust_learning_rate={"embedding": 2}), "no lr scheduler to scale", 0.1),
        ({"optimizer": {"Rprop": {"lr": 0.3}}, "schedulers": CONSTANT}, "ConstantLR: ignored", 0.3),
        (
            {"optimizer": {"Hybrid": {"sinkhorn": {"lr": 2e-3}}}, "schedulers": CONSTANT},
            "sinkhorn.lr",
            1.0,
        ),
        (sgd() | {"x-optimizer": {"N": 1, "n": 2}}, "x-optimizer: not a key of ModelZoo's", 0.1),
    ],
)
def test_what_has_no_effect_gets_a_warning(config, message, lr):
    with pytest.warns(ConfigWarning, match=message):
        assert rates(config, 1) == [lr]


def test_a_dict_needs_neither_yaml_nor_cerebras():
    program = (
        "import sys; sys.modules.update(yaml=None, cerebras=None); import static_optim, torch;"
        "static_optim.from_config({'AdamW': {'lr': 0.1}}, torch.nn.Linear(2, 2))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_muon_block_decays_at_the_adjusted_rate():
    layer = nn.Linear(100, 4, bias=False)
    optimizer, _ = from_config({"Muon": {"lr": 0.1, "weight_decay": 0.5}}, layer)
    expected, layer.weight.grad = layer.weight * (1 - 0.1 * 0.2 * 10 * 0.5), torch.zeros(4, 100)
    optimizer.step()
    torch.testing.assert_close(layer.weight, expected)


@pytest.mark.parametrize("scheduled", [False, True])
def test_hybrids_blocks_keep_their_rates_and_decays(scheduled):
    block = {"lr": 0.25, "muon": {"lr": 1.0, "weight_decay": 0.01}, "adamw": {"lr": 0.125}}
    schedulers = [{"ConstantLR": {"learning_rate": 0.5}}, {"ConstantWD": {"val": 0.2}}]
    config = {"optimizer": {"Hybrid": block}, "schedulers": schedulers if scheduled else []}
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4))
    groups = [group for group in from_config(config, model)[0].param_groups if group["params"]]
    settings = {group["algorithm"]: (group["lr"], group["weight_decay"]) for group in groups}
    factor = 1 + scheduled
    assert settings["muon"] == pytest.approx((factor * 1.0, factor * 0.01))
    assert (settings["sinkhorn"][0], settings["adamw"][0]) == (factor * 0.25, factor * 0.125)


@pytest.mark.parametrize("place", ["muon", "matrices", "routing"])
def test_arguments_under_hybrid_are_read_like_any_others(place):
    def build(**given):
        block = {"muon": given, "matrices": {"Muon": given}, "routing": {"*0.w*": {"muon": given}}}
        config = {"optimizer": {"Hybrid": {place: block[place], "lr": 1, "max_grad_norm": "inf"}}}
        optimizer, _ = from_config(config, torch.nn.Sequential(torch.nn.Linear(4, 4)))
        return next(g for g in optimizer.param_groups if g["algorithm"] == "muon" and g["params"])

    group = build(Nesterov="false", learning_rate="3e-3", state_dtype="int8")
    assert (group["nesterov"], group["lr"], group["state_dtype"]) == (False, 3e-3, torch.int8)
    assert group["max_grad_norm"] == math.inf
    with pytest.raises(ValueError, match=rf"Hybrid\.{place}.*nestrov: unknown key"):
        build(nestrov=True)
