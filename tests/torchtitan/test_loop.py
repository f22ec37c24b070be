"""torchtitan's own trainer and debug Llama, on ranks that talk over the loopback interface."""

import math

import pytest
from torch import nn

from static_optim.interop import load_distributed
from tests.distributed.ranks import ranks_of
from tests.torchtitan import on_cpu
from tests.torchtitan.runs import (
    assert_follows,
    assert_resumes,
    from_step_3,
    losses,
    optimizer_of,
    trainer_for,
)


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
        config.optim.optimizer.arguments |= dict(
            max_grad_norm=math.inf, skip_nonfinite=True, skip_spikes=6.0, statistics=True
        )
        config.optim.optimizer.groups = [{"params": "lm_head.*", "lr": 0.005}]  # on one stage

    logged, optimizer = assert_resumes(folder, "--stages=2", edit=measure_the_norm)
    assert logged[5][1] > 1 and optimizer.grad_norm.item() == pytest.approx(1, rel=1e-4)  # clipped
    statistics = optimizer.statistics()
    assert statistics["update_norm"].min() > 0 and len(statistics.names) == len(optimizer.routing())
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
