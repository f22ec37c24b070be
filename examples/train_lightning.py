"""Train a small GPT for two epochs under Lightning, then the second again from a checkpoint.

python examples/train_lightning.py --optimizer Hadron
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import lightning
import torch
from gpt import GPT, load_text, next_byte_loss, sample_batch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader, TensorDataset

from static_optim import AdamW, Hadron, Hybrid, SophiaG

BATCH_SIZE, CONTEXT = 8, 32
OPTIMIZERS = {
    "AdamW": lambda model: AdamW(model.parameters(), lr=1e-2),
    # Lightning makes one backward pass a step, so Sophia estimates from that.
    "SophiaG": lambda model: SophiaG(
        model.parameters(), lr=2e-3, bs=BATCH_SIZE * CONTEXT, hessian_interval=10
    ),
    "Hybrid": lambda model: Hybrid(model, lr=1e-2),
    "Hadron": lambda model: Hadron(model, lr=2e-2),
}


class LanguageModel(lightning.LightningModule):
    def __init__(self, optimizer_name: str) -> None:
        super().__init__()
        self.gpt = GPT(CONTEXT, width=32)
        self.optimizer_name = optimizer_name
        self.losses: dict[int, float] = {}  # by step

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = next_byte_loss(self.gpt(batch[0]), batch[1])
        self.losses[self.global_step + 1] = loss.item()
        return loss

    def configure_optimizers(self) -> dict:
        optimizer = OPTIMIZERS[self.optimizer_name](self.gpt)
        steps = self.trainer.estimated_stepping_batches
        scheduler = OneCycleLR(optimizer, optimizer.defaults["lr"], steps, cycle_momentum=False)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


def fit(
    optimizer: str, batches: int, folder: str, resume: Path | None = None, **arguments
) -> dict[int, float]:
    """The loss of each step that this run takes. `arguments` go to the `Trainer`."""
    torch.manual_seed(0)
    dataset = TensorDataset(*sample_batch(load_text()[0], batches * BATCH_SIZE, CONTEXT))
    model = LanguageModel(optimizer)
    every_epoch = ModelCheckpoint(folder, filename="{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        max_epochs=2, devices=1, logger=False, callbacks=every_epoch, **arguments
    )
    trainer.fit(model, DataLoader(dataset, BATCH_SIZE), ckpt_path=resume)
    return model.losses


def whole_and_resumed(
    optimizer: str, batches: int, **arguments
) -> tuple[dict[int, float], dict[int, float]]:
    """The losses of a whole run, and of its second epoch run again by a new Trainer."""
    with TemporaryDirectory() as folder:
        whole = fit(optimizer, batches, folder, **arguments)
        return whole, fit(optimizer, batches, folder, Path(folder, "epoch=0.ckpt"), **arguments)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Train a small GPT under Lightning, with a resume."
    )
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="Hybrid")
    parser.add_argument("--batches", type=int, default=75, help="in each of the two epochs")
    args = parser.parse_args()
    if args.batches < 2:
        parser.error("--batches must be at least 2")

    whole, resumed = whole_and_resumed(args.optimizer, args.batches)
    last = max(whole)
    print(f"loss: {whole[1]:.3f} -> {whole[last]:.6f}")
    print(f"resumed for steps {min(resumed)} to {last}: {resumed[last]:.6f}")
    print(f"largest difference: {max(abs(whole[step] - resumed[step]) for step in resumed):g}")


if __name__ == "__main__":
    main()
