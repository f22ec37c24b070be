"""torchtitan's own trainer and debug Llama, on ranks that talk over the loopback interface."""

import math

import pytest
from torch import nn
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from static_optim.interop import load_distributed
from tests.distributed.ranks import ranks_of
from tests.torchtitan import on_cpu


def trainer_for(folder, *arguments, edit=lambda config: None):
    on_cpu.prepare()
    _clear_sharding_prop_cache()  # it has the meshes of the last trainer
    from examples import train_torchtitan as example

    options = example.parse(["--length=8", "--steps=5", f"--folder={folder}", *arguments])
    config = example.recipe(options)
    config.training.mixed_precision_param = "float32"
    edit(config)
    trainer = config.build()
    on_cpu.use_plain_sums(trainer.engine.model_parts)
    return trainer


def optimizer_of(trainer):
    return trainer.engine.optim.optimizers.optimizers[0]


def losses(trainer):
    """The loss and the gradient's norm that torchtitan logs at each step that it takes."""
    logged = {}
    trainer.metrics_processor.log = lambda step, loss, _, norm, **more: logged.update(
        {step: (loss, norm)}
    )
    trainer.train()
    trainer.close()
    return logged


def from_step_3(config, *excluded):
    config.checkpointer.load_step, config.checkpointer.load_only = 3, True
    config.checkpointer.exclude_from_loading = list(excluded)


def assert_follows(ours, theirs, steps):
    assert list(ours) == list(steps)
    for step, logged in ours.items():
        assert logged == pytest.approx(theirs[step], rel=1e-5)


def assert_resumes(folder, *arguments, edit=lambda config: None):
    straight = losses(trainer_for(folder, *arguments, edit=edit))
    trainer = trainer_for(folder, *arguments, edit=lambda x: (edit(x), from_step_3(x)))
    assert losses(trainer) == {step: straight[step] for step in (4, 5)}
    assert optimizer_of(trainer).global_step == 5
    return straight, optimizer_of(trainer)


def adamw_on_shards(folder):
    theirs = losses(trainer_for(folder / "torch", "--optimizer=torch"))
    assert theirs[5][0] < theirs[1][0] - 1
    assert_follows(assert_resumes(folder / "ours", "--optimizer=AdamW")[0], theirs, range(1, 6))

    trainer = trainer_for(
        folder / "torch",
        "--optimizer=AdamW",
        edit=lambda x: from_step_3(x, "optimizer", "lr_scheduler"),
    )
    saved = folder / "torch" / "checkpoint" / "step-3"
    load_distributed(saved, trainer.engine.model_parts, optimizer_of(trainer))
    trainer.engine.optim.lr_schedulers.load_state_dict({"last_epoch": 3})
    assert_follows(losses(trainer), theirs, (4, 5))


def hybrid_in_stages(folder):
    def measure_the_norm(config):
        config.optim.optimizer.arguments |= dict(max_grad_norm=math.inf, skip_spikes=6.0)
        config.optim.optimizer.groups = [{"params": "lm_head.*", "lr": 0.005}]  # on one stage

    logged, optimizer = assert_resumes(folder, "--stages=2", edit=measure_the_norm)
    assert logged[5][1] > 1 and optimizer.grad_norm.item() == pytest.approx(1, rel=1e-4)  # clipped
    for route in optimizer.routing():
        is_hidden = route.parameter.startswith("layers.")
        expected = "adamw" if len(route.shape) == 1 else "muon" if is_hidden else "sinkhorn"
        assert route.algorithm == expected

    def misspell(config):
        config.optim.optimizer.arguments["routing"]["lm_haed.*"] = "adamw"

    with pytest.raises(ValueError, match=r"'lm_haed\.\*' matches no parameter"):
        trainer_for(folder, "--stages=2", edit=misspell)


def test_adamw_has_torchs_losses_resumes_and_takes_over_torchs_run(tmp_path):
    ranks_of(2).run(adamw_on_shards, folder=tmp_path)


def test_hybrid_spans_the_stages_and_resumes(tmp_path):
    ranks_of(2).run(hybrid_in_stages, folder=tmp_path)


def configs():
    on_cpu.prepare()
    from torchtitan.components.optim import Optim

    from static_optim_backends.torchtitan import with_optimizer

    for algorithm, message in (("adamw!", "must be a class or one of"), ("KFAC", "whole layers")):
        with pytest.raises(ValueError, match=message):
            with_optimizer(Optim.Config(), algorithm)

    config = with_optimizer(Optim.Config(), "Lamb", [{"params": "*bias", "lr": 0.5}], lr=0.1)
    container = config.optimizer.build(model_parts=[nn.Linear(2, 2)], enable_cuda_graph=True)
    groups = container.optimizers[0].param_groups
    found = [(group["param_names"], group["lr"], group["capturable"]) for group in groups]
    assert found == [(["bias"], 0.5, True), (["weight"], 0.1, True)]


def test_groups_go_by_name_and_are_capturable_and_the_unfit_is_refused():
    ranks_of(2).run(configs)
