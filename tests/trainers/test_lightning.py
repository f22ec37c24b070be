import importlib

import pytest
import torch

from static_optim import Hadron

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
def test_clipped_float16_training_does_not_depend_on_the_loss_scale(optimizer, monkeypatch):
    example = importlib.import_module("train_lightning")

    def losses(scale):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        monkeypatch.setitem(
            example.OPTIMIZERS, "Hadron", lambda model: Hadron(model, 2e-2, grad_scaler=scaler)
        )
        precision = plugins.MixedPrecision("16-mixed", "cpu", scaler)
        return example.fit(
            optimizer, 3, f"scale-{scale}", plugins=precision, gradient_clip_val=0.5, **QUIET
        )

    small, large = losses(64.0), losses(4096.0)
    assert large == pytest.approx(small, abs=0.01)
    assert large[6] < large[1] - 0.1
