"""Does AdamW suit these parameters better than Hybrid's choice? python -m benchmarks.routing

It trains small Hugging Face models on bytes, on the CPU. It needs transformers and peft.
"""

import argparse
import inspect
import multiprocessing
import warnings
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn

from examples.gpt import load_text, sample_batch
from static_optim import Hybrid

STEPS, RATES, SEEDS = 300, (0.005, 0.01, 0.02), range(3)
SIZES = dict(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2)
HEADS = dict(num_attention_heads=4, num_key_value_heads=4)
CASES: dict[str, list[dict[str, Any]]] = {
    "Mixtral": [{}, dict(routing={"routers": "adamw"}), dict(matrices="hadron")],
    "T5": [{}, dict(routing={"position_biases": "adamw"})],
    "Mamba": [{}, dict(routing={"decay_rates": "adamw"})],
    "Llama with LoRA": [{}, dict(routing={"adapters": "adamw"})],
}


def loss_on(model: nn.Module, tokens: Tensor) -> Tensor:
    if model.config.is_encoder_decoder:  # which continues the first quarter
        return model(tokens[:, :8], labels=tokens[:, 8:].contiguous()).loss
    return model(tokens, labels=tokens).loss


def trained(model: nn.Module, path: Path | None, rate: float, **settings: Any) -> float:
    (text, held), optimizer = load_text(path), Hybrid(model, rate, max_grad_norm=1.0, **settings)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda t: min((t + 1) / 20, 1 - t / STEPS)
    )
    for _ in range(STEPS):
        loss_on(model, sample_batch(text, 16, 32)[0]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return float(loss_on(model.eval(), sample_batch(held, 512, 32, torch.Generator())[0]))


def validation_loss(name: str, settings: dict[str, Any], rate: float, seed: int) -> float:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    if name == "T5":
        sizes = dict(d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4, dropout_rate=0.0)
        config = transformers.T5Config(vocab_size=256, decoder_start_token_id=0, **sizes)
        return trained(transformers.T5ForConditionalGeneration(config), None, rate, **settings)
    kind = name.split()[0].lower()
    own = dict(state_size=8) if kind == "mamba" else HEADS
    config = transformers.AutoConfig.for_model(kind, **SIZES, **own)
    model, path = transformers.AutoModelForCausalLM.from_config(config), None
    if kind == "llama":  # from prose to source code
        trained(model, None, 0.01)
        model = peft.get_peft_model(
            model.train(), peft.LoraConfig(r=4, target_modules="all-linear")
        )
        path = Path(inspect.getfile(inspect))
    return trained(model, path, rate, **settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int)
    with multiprocessing.Pool(parser.parse_args().processes) as pool:
        for name, settings in [(model, each) for model in CASES for each in CASES[model]]:
            losses = pool.starmap(validation_loss, product([name], [settings], RATES, SEEDS))
            by_rate = {r: losses[i * len(SEEDS) :][: len(SEEDS)] for i, r in enumerate(RATES)}
            rate, best = min(by_rate.items(), key=lambda pair: mean(pair[1]))
            spread = f"{min(best):.3f} to {max(best):.3f}"
            print(f"{name}, {settings}, rate {rate}: {mean(best):.3f} ({spread})", flush=True)


if __name__ == "__main__":
    main()
