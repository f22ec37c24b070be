import importlib

import pytest
import torch

from static_optim_checks import exported_optimizers

plugins = pytest.importorskip("lightning.pytorch.plugins")

QUIET = dict(accelerator="cpu", enable_progress_bar=False, enable_model_summary=False)


@pytest.mark.filterwarnings("error:.*(no Hessian|no statistics|lr_scheduler.step)")
@pytest.mark.parametrize(
    "arguments",
    [{}, dict(accumulate_grad_batches=2, gradient_clip_val=0.5, precision="bf16-mixed")],
    ids=["plain", "accumulated, clipped, bf16"],
)
@pytest.mark.parametrize("optimizer", ["AdamW", "SophiaG", "Hybrid", "Hadron"])
def test_learns_and_a_resumed_run_has_the_same_losses(optimizer, arguments):
    example = importlib.import_module("train_lightning")
    whole, resumed = example.whole_and_resumed(optimizer, batches=8, **QUIET, **arguments)
    last = len(whole)
    assert resumed == {step: whole[step] for step in range(last // 2 + 1, last + 1)}
    assert whole[last] < whole[1] - 0.1


@pytest.mark.parametrize("optimizer", ["AdamW", "Hadron"])
def test_clipped_float16_training_does_not_depend_on_the_loss_scale(optimizer):
    example = importlib.import_module("train_lightning")

    def losses(scale):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        precision = plugins.MixedPrecision("16-mixed", "cpu", scaler)
        return example.fit(
            optimizer, 3, f"scale-{scale}", plugins=precision, gradient_clip_val=0.5, **QUIET
        )

    small, large = losses(64.0), losses(4096.0)
    assert large == pytest.approx(small, abs=0.01)
    assert large[6] < large[1] - 0.1


@pytest.mark.filterwarnings("ignore:.*(plain SGD|no Hessian)")
@pytest.mark.parametrize("name", ["SophiaG", "Hybrid", "Hadron"])
def test_its_wrapper_keeps_nothing_that_belongs_to_the_optimizer(name):
    from lightning.pytorch.core.optimizer import LightningOptimizer

    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 2))
    wrapper = LightningOptimizer(exported_optimizers()[name](model.parameters()))
    before = set(vars(wrapper))
    if hasattr(wrapper, "attach"):
        wrapper.attach(model)
    model.double()(torch.ones(1, 3).double()).sum().backward()
    if name == "SophiaG":
        wrapper.schedule_hessian_update()
    wrapper.preinitialize()
    wrapper.load_state_dict(wrapper.state_dict())
    wrapper.optimizer.step()
    assert set(vars(wrapper)) == before
