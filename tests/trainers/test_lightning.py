import importlib
from csv import DictReader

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


def test_the_callback_logs_statistics_and_warns_only_of_a_stall():
    import lightning

    from static_optim import AdamW
    from static_optim.callbacks.lightning import LogStatistics

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return AdamW(self.parameters(), statistics=True, skip_nonfinite=True)

    logger, batches = lightning.pytorch.loggers.CSVLogger("logs"), torch.ones(12, 1)
    batches[[1, 7, 8, 9, 10, 11]] = torch.inf
    callbacks = [LogStatistics(patience=3)]
    trainer = lightning.Trainer(
        max_epochs=1, logger=logger, log_every_n_steps=6, callbacks=callbacks, **QUIET
    )
    with pytest.warns(match="steps were skipped") as caught:
        trainer.fit(Module(), torch.utils.data.DataLoader(batches))
    assert [str(each.message) for each in caught if "skipped" in str(each.message)] == [
        "The last 3 steps were skipped. The gradients of layer.weight are not finite."
    ]
    with open(logger.experiment.metrics_file_path) as file:
        rows = [
            (x["step"], x["skipped_steps"], x["grad_norm/layer.weight"]) for x in DictReader(file)
        ]
    assert rows == [("6", "1", "1.0"), ("12", "6", "inf")]
