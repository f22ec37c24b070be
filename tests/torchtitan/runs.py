"""Short runs of the example, in a process group that exists already."""

import pytest
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from tests.torchtitan import on_cpu


def trainer_for(folder, *arguments, edit=lambda config: None):
    if is_on_cpu := dist.get_backend() == "gloo":
        on_cpu.prepare()
    _clear_sharding_prop_cache()  # it has the meshes of the last trainer
    from examples import train_torchtitan as example

    options = example.parse(["--length=8", "--steps=5", f"--folder={folder}", *arguments])
    config = example.recipe(options)
    config.training.mixed_precision_param = "float32"
    edit(config)
    trainer = config.build()
    if is_on_cpu:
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
