"""The real ModelZoo Trainer, through `static-optim-cszoo`. Skipped unless ModelZoo is installed."""

import importlib.util
import math
import runpy
import sys
import types
import warnings
from functools import partial
from pathlib import Path

import cerebras.pytorch as cstorch
import pytest
import torch
import yaml

import static_optim
from static_optim_checks.cerebras import cirh, without_cluster
from static_optim_checks.cerebras.isolation import isolated
from tests.cerebras.support import FACTORIES, MATRICES_ONLY, in_own_process
from tests.rules.examples import WATCHING

pytest.importorskip("cerebras.modelzoo")

# The Trainer always imports its evaluation harnesses, which training does not use.
if not all(map(importlib.util.find_spec, ("lm_eval", "bigcode_eval"))):
    import cerebras.modelzoo.trainer

    extensions = cerebras.modelzoo.trainer.extensions = types.ModuleType("extensions")
    sys.modules["cerebras.modelzoo.trainer.extensions"] = extensions

from cerebras.modelzoo.trainer import callbacks
from cerebras.modelzoo.trainer.utils import configure_trainer_from_config
from cerebras.modelzoo.trainer.validate import construct_trainer_config, validate_trainer_params

from static_optim_backends.cerebras import averaged_weights, cszoo

EXAMPLES = Path(__file__).parents[2] / "examples" / "modelzoo"
STEPS = 10
RUNS = {
    "StaticLamb": ("hybrid.yaml", {"weight_decay": 0.01, "bias_correction": False}),
    "StaticSophiaG": ("sophia.yaml", None),
    "StaticHadron": ("hybrid.yaml", {"TCov": 2, "sweeps": 1, "kl_clip": None}),
    "StaticHybrid": ("hybrid.yaml", None),
}


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    construct_trainer_config("gpt2")  # imports the model here, once for all forked processes
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("data"))
        return str(runpy.run_path(EXAMPLES / "make_data.py")["folder"].absolute())


def config_for(data_dir, name, example="sophia.yaml", block=None):
    config = yaml.safe_load((EXAMPLES / example).read_text())
    init = config["trainer"]["init"]
    init.update(loop={"max_steps": STEPS}, checkpoint={"steps": STEPS // 2})
    if block is not None:
        init["optimizer"] = {name: block}
    config["trainer"]["fit"]["train_dataloader"]["data_dir"] = data_dir
    return config


def fit(config, *arguments):
    """Run the console script. Returns the losses."""
    losses = []

    class Losses(callbacks.Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            cstorch.step_closure(lambda loss: losses.append(loss.item()))(outputs["loss"])

    Path("config.yaml").write_text(yaml.safe_dump(config))
    sys.argv = ["static-optim-cszoo", "fit", "config.yaml", *map(str, arguments)]
    with Losses():
        cszoo.main()
    return losses


@pytest.mark.parametrize("name", RUNS)
def test_trains_and_resumes_with_the_same_losses(name, data_dir, tmp_path):
    config = config_for(data_dir, name, *RUNS[name])
    losses = isolated(partial(fit, config, "--model_dir", tmp_path))
    print(name, losses)
    assert len(losses) == STEPS and losses[-1] < losses[0] - 0.2
    checkpoint = tmp_path / f"checkpoint_{STEPS // 2}.mdl"
    assert isolated(partial(fit, config, "--checkpoint_path", checkpoint)) == losses[STEPS // 2 :]


@pytest.mark.parametrize("name", RUNS)
def test_lowers_with_every_tensor_an_output(name, data_dir):
    config = config_for(data_dir, name, *RUNS[name])
    config["trainer"]["init"]["optimizer"][name].update(WATCHING)
    config["trainer"]["init"]["precision"].update(
        enabled=True, fp16_type="cbfloat16", loss_scaling_factor="dynamic"
    )

    def lower():
        state_names, weight_names = set(), []

        class Names(callbacks.Callback):
            def on_fit_start(self, trainer, *args):
                for index, state in trainer.optimizer.state_dict()["state"].items():
                    state_names.update(f"state.optimizer.state.{index}.{key}" for key in state)
                weight_names.extend(dict(trainer.model.named_parameters()))

        with without_cluster() as graphs, Names():
            fit(config, "--target_device", "CSX", "--compile_only")
        return state_names, weight_names, cirh.inputs_and_outputs(graphs[0])[1]

    state_names, weight_names, outputs = isolated(lower)
    assert state_names and state_names <= outputs
    # A tied weight may go by either of its names.
    assert sum(name.startswith("state.model.") for name in outputs) == len(weight_names)


def test_every_optimizer_is_built_from_yaml(data_dir):
    blocks = {f"Static{name}": factory.keywords for name, factory in FACTORIES.items()}
    blocks |= {"AdamW": {}, "Lamb": {}}

    def build_all():
        schema = construct_trainer_config("gpt2")
        built = {}
        for name, block in blocks.items():
            block = {"learning_rate": "2e-4", **block}  # an alias, and text to PyYAML
            if name.startswith("Static"):
                block["state_dtype"] = "bfloat16"
            config = config_for(data_dir, name.lower(), block=block)
            del config["trainer"]["init"]["schedulers"]
            trainer = schema.model_validate(config["trainer"], context={})
            try:
                optimizer = configure_trainer_from_config(trainer, "train").optimizer
                built[name] = type(optimizer).__module__.split(".")[0], optimizer.defaults["lr"]
            except RuntimeError as error:
                built[name] = str(error.__cause__)
        return built

    built = isolated(build_all)
    for name in MATRICES_ONLY:  # GPT-2 has biases
        assert "Hybrid" in built.pop(f"Static{name}")
    package = {True: "static_optim_backends", False: "cerebras"}
    assert built == {name: (package[name.startswith("Static")], 2e-4) for name in built}


def test_a_missing_argument_is_refused_by_name(data_dir):
    with (
        pytest.raises(ValueError, match=r"staticsophiag\.bs\s+Field required"),
        pytest.warns(match="Failed to validate"),
    ):
        validate_trainer_params(config_for(data_dir, "StaticSophiaG", block={}))


def test_a_misspelt_argument_is_refused_by_name(data_dir):
    with (
        pytest.raises(ValueError, match=r"StaticLamb has no arguments \['wieght_decay'\]"),
        pytest.warns(match="Failed to validate"),
    ):
        validate_trainer_params(config_for(data_dir, "StaticLamb", block={"wieght_decay": 0.1}))


def test_another_optimizers_checkpoint_says_how_to_take_the_weights(data_dir, tmp_path):
    isolated(partial(fit, config_for(data_dir, "AdamW", block={}), "--model_dir", tmp_path))
    config = config_for(data_dir, "StaticLamb", block={})
    resume = partial(fit, config, "--checkpoint_path", tmp_path / f"checkpoint_{STEPS // 2}.mdl")

    def refusal():
        with pytest.raises(Exception) as caught:
            resume()
        return f"{caught.value} {caught.value.__cause__}"

    assert "load_checkpoint_states" in isolated(refusal)
    only_weights = {"LoadCheckpointStates": {"load_checkpoint_states": "model"}}
    config["trainer"]["init"]["callbacks"] = [only_weights]
    assert len(isolated(resume)) == STEPS


@pytest.mark.parametrize("layout", ["experimental", "optimized"])
@pytest.mark.parametrize("name", ["StaticHybrid", "StaticHadron"])
def test_the_experts_of_a_mixture_get_matrix_steps(name, layout, data_dir):
    config = config_for(data_dir, name, *RUNS[name])
    moe = dict(num_experts=3, top_k=2, moe_implementation=layout, load_balancing_loss_coef=0.01)
    config["trainer"]["init"]["model"]["moe"] = moe

    def train():
        found = []

        class Experts(callbacks.Callback):
            def on_fit_end(self, trainer, loop):
                optimizer = trainer.optimizer
                rows = optimizer.routing() if name == "StaticHybrid" else optimizer.layers()
                found.extend(tuple(row) for row in rows if "expert" in row[0])

        with Experts(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            losses = fit(config)
        return losses, found, [str(w.message) for w in caught if "plain SGD" in str(w.message)]

    losses, experts, warned = isolated(train)
    assert losses[-1] < losses[0] - 0.2 and experts
    if name == "StaticHybrid":
        reason = "matrix" if layout == "experimental" else "experts stored as (out, experts, in)"
        assert {row[4] for row in experts if "weight" in row[0]} == {reason}
    elif layout == "experimental":
        assert all(preconditioned for _, preconditioned, _ in experts)
    else:
        assert len(warned) == 1 and "expert_weights" in warned[0]


@in_own_process
def test_an_expert_has_the_factors_of_a_linear_on_its_own_tokens():
    from cerebras.modelzoo.layers.SparseMoEBlock import SparseActLinear

    torch.manual_seed(0)
    expert, linear = SparseActLinear(4, 3), torch.nn.Linear(4, 3)
    linear.load_state_dict(expert.state_dict())
    tokens, taken = torch.randn(2, 8, 4), torch.rand(2, 8) < 0.4
    states = []
    for layer, inputs in ((expert, (tokens, taken.float())), (linear, (tokens[taken],))):
        optimizer = static_optim.KFAC(layer, stat_decay=0.5)
        layer(*inputs).sin().sum().backward()
        optimizer.step()
        states.append(dict(optimizer.state[layer.weight]))
    for key in ("input_factor", "output_factor", "momentum_buffer"):
        torch.testing.assert_close(*(state[key] for state in states), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "block"), [("StaticAdamW", {"ema": 0.9}), ("StaticScheduleFreeAdamW", {})]
)
def test_the_average_is_exported_and_validated(name, block, data_dir, tmp_path):
    config, path = config_for(data_dir, name, block=block), tmp_path / f"checkpoint_{STEPS}.mdl"

    def train_and_export():
        class Compare(callbacks.Callback):
            def on_fit_end(self, trainer, loop):
                checkpoint = cstorch.load(path)
                with trainer.optimizer.averaged():
                    expected = trainer.model.state_dict()
                    torch.testing.assert_close(averaged_weights(checkpoint), expected)
                cstorch.save({"model": averaged_weights(checkpoint)}, tmp_path / "exported.mdl")

        with Compare():
            fit(config, "--model_dir", tmp_path)

    def validate(checkpoint, *added):
        losses, trainer = [], config["trainer"]
        trainer["init"].update(callbacks=list(added), loop={"eval_steps": 1})
        trainer["validate"] = {"val_dataloader": trainer["fit"]["train_dataloader"]}

        class Losses(callbacks.Callback):
            def on_validate_batch_end(self, trainer, model, outputs, batch, batch_idx):
                cstorch.step_closure(lambda loss: losses.append(loss.item()))(outputs["loss"])

        Path("config.yaml").write_text(yaml.safe_dump(config))
        sys.argv = [
            "static-optim-cszoo",
            "validate",
            "config.yaml",
            "--checkpoint_path",
            str(checkpoint),
        ]
        with Losses():
            cszoo.main()
        return losses

    isolated(train_and_export)
    averaged = isolated(partial(validate, path, {"LoadAverage": {}}))
    assert averaged == isolated(partial(validate, tmp_path / "exported.mdl"))
    assert averaged != isolated(partial(validate, path))


def test_statistics_are_logged_and_a_stall_is_reported(data_dir):
    config = config_for(data_dir, "StaticAdamW", block=WATCHING)
    config["trainer"]["init"].update(
        loop={"max_steps": 22}, checkpoint={}, logging={"log_steps": 11}
    )

    def train():
        logged = {}

        class Overflow(callbacks.Callback):
            def on_fit_start(self, trainer, *args):
                trainer.loggers[0].log_metrics = lambda metrics, step: logged.update(metrics)

            def on_after_backward(self, trainer, model, outputs):
                next(model.parameters()).grad.fill_(torch.inf)

        with (
            Overflow(),
            pytest.warns(match="last 20 steps were skipped. The gradients of model.emb"),
        ):
            fit(config)
        return {key: float(x) for key, x in logged.items() if "skipped" in key or "_norm/" in key}

    logged = isolated(train)
    assert [x for key, x in logged.items() if key.endswith("skipped_steps")] == [22]
    assert any(math.isnan(value) for key, value in logged.items() if "grad_norm/" in key)


def test_mup_gives_hybrids_matrices_the_root_of_adams_scale(data_dir):
    config = config_for(data_dir, "StaticHybrid", "hybrid.yaml")
    init = config["trainer"]["init"]
    init["model"].update(mup_base_hidden_size=8, mup_base_filter_size=16)
    init.update(schedulers=[{"ConstantLR": {"learning_rate": 0.01}}], loop={"max_steps": 2})

    def train():
        rates = []

        class Rates(callbacks.Callback):
            def on_before_optimizer_step(self, trainer, model, optimizer):
                groups = [group for group in optimizer.param_groups if group["params"]]
                rates.append({(g["algorithm"], round(float(g["lr"]), 6)) for g in groups})

        with Rates():
            fit(config)
        return rates

    assert isolated(train) == [{("muon", 0.005), ("sinkhorn", 0.01), ("adamw", 0.01)}] * 2
