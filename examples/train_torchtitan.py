"""Train torchtitan's debug Llama in torchtitan's own loop. Run it again to resume.

torchrun --nproc-per-node 1 examples/train_torchtitan.py --optimizer Hybrid --steps 20
"""

import argparse
import json
import os
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer, models, pre_tokenizers
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.observability.logging import init_logger
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

from static_optim_backends.torchtitan import with_optimizer

SETTINGS = {
    "AdamW": dict(lr=8e-4, betas=(0.9, 0.95), weight_decay=0.1),  # those of torchtitan's recipe
    "Hybrid": dict(lr=0.01, rates={"gains": 1e-3}),
}


def recipe(options):
    parallelism = ParallelismConfig(
        pipeline_parallel_degree=options.stages,
        pipeline_parallel_schedule="Interleaved1F1B",
        num_pp_microbatches=options.stages,
    )
    config = llama3_debugmodel(options.length, parallelism=parallelism, attn_backend="flex")
    if options.optimizer != "torch":
        config.optim = with_optimizer(
            config.optim, options.optimizer, **SETTINGS[options.optimizer]
        )
    config.optim.enable_cuda_graph = options.cuda_graph
    config.training.steps, config.debug.seed = options.steps, 0
    config.dump_folder = str(options.folder)
    config.checkpointer = CheckpointManager.Config(interval=3, last_save_model_only=False)
    read_pythons_manual(config, options.folder / f"data-{os.environ['RANK']}")
    return config


def read_pythons_manual(config, folder):
    """torchtitan's package has neither its test data nor their tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    (folder / "text.json").write_text(json.dumps([{"text": text} for text in topics.values()]))
    config.hf_assets_path, packing = str(folder), config.dataloader.dataset
    files = {"data_files": str(folder / "text.json"), "cache_dir": str(folder)}
    source = replace(packing.dataset.source, load_dataset_kwargs=files)
    config.dataloader.dataset = replace(packing, dataset=replace(packing.dataset, source=source))


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", choices=[*SETTINGS, "torch"], default="Hybrid")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=512, help="of a sequence")
    parser.add_argument("--stages", type=int, default=1, help="the other ranks are FSDP2's")
    parser.add_argument("--cuda-graph", action="store_true", help="capture the optimizer's step")
    parser.add_argument("--folder", type=Path, default=Path("runs/torchtitan"))
    return parser.parse_args(arguments)


if __name__ == "__main__":
    init_logger()
    trainer = recipe(parse()).build()
    trainer.train()
    trainer.close()
