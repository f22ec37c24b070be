"""Fine-tune distilgpt2 under the Hugging Face Trainer, then again from the halfway checkpoint.

python examples/finetune_hf.py --optimizer Hybrid
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from gpt import load_text
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from static_optim import AdamW, Hadron, Hybrid, SophiaG

BATCH_SIZE, CONTEXT = 2, 64
OPTIMIZERS = {
    "AdamW": lambda model: AdamW(model.parameters(), lr=1e-4),
    # The Trainer makes one backward pass a step, so Sophia estimates from that.
    "SophiaG": lambda model: SophiaG(
        model.parameters(), lr=5e-5, bs=BATCH_SIZE * CONTEXT, hessian_interval=10
    ),
    "Hybrid": lambda model: Hybrid(model, lr=2e-4),
    # Factors of 3,072 rows are slow on a CPU: keep their diagonals only.
    "Hadron": lambda model: Hadron(model, lr=1e-3, max_factor_size=1024),
}


def finetune(
    model_name: str, dataset: list[dict], optimizer: str, resume: Path | None = None, **arguments
) -> dict[int, float]:
    """The loss of each step. `arguments` go to `TrainingArguments`."""
    model = AutoModelForCausalLM.from_pretrained(model_name)
    trainer = Trainer(
        model,
        TrainingArguments(
            per_device_train_batch_size=BATCH_SIZE,
            logging_steps=1,
            report_to="none",
            dataloader_pin_memory=False,
            **arguments,
        ),
        train_dataset=dataset,
        optimizers=(OPTIMIZERS[optimizer](model), None),  # the Trainer adds its own scheduler
    )
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return {log["step"]: log["loss"] for log in trainer.state.log_history if "loss" in log}


def whole_and_resumed(
    model_name: str, dataset: list[dict], optimizer: str, steps: int, **arguments
) -> tuple[dict[int, float], dict[int, float]]:
    """The losses of a whole run, and of its second half run again by a new Trainer."""
    half = steps // 2
    with TemporaryDirectory() as folder:
        arguments |= dict(max_steps=steps, save_steps=half, output_dir=folder)
        whole = finetune(model_name, dataset, optimizer, **arguments)
        checkpoint = Path(folder, f"checkpoint-{half}")
        resumed = finetune(model_name, dataset, optimizer, checkpoint, **arguments)
    return whole, {step: loss for step, loss in resumed.items() if step > half}


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a language model, with a resume.")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="Hybrid")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")

    text = bytes(load_text()[0].tolist()).decode(errors="ignore")
    tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False, return_tensors="pt")
    windows = tokens["input_ids"][0].split(CONTEXT)[:-1]
    dataset = [{"input_ids": window, "labels": window} for window in windows]

    whole, resumed = whole_and_resumed(args.model, dataset, args.optimizer, args.steps)
    print("step  whole run  resumed")
    for step, loss in whole.items():
        print(f"{step:4}  {loss:9.6f}", f"{resumed[step]:9.6f}" if step in resumed else "")
    print(f"largest difference: {max(abs(whole[step] - resumed[step]) for step in resumed):g}")


if __name__ == "__main__":
    main()
