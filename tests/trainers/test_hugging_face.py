import importlib

import pytest
import torch

from static_optim import Hybrid
from static_optim_checks import exported_optimizers
from tests.support import MATRICES_ONLY

transformers = pytest.importorskip("transformers")


def tiny_gpt2(kind="GPT2LMHeadModel", **changes):
    torch.manual_seed(0)
    sizes = dict(vocab_size=24, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **changes)
    return getattr(transformers, kind)(config)


@pytest.fixture
def example():
    return importlib.import_module("finetune_hf")


@pytest.fixture
def dataset():
    """Random tokens, for a random model that is saved in the folder "tiny"."""
    tiny_gpt2().save_pretrained("tiny")
    return [{"input_ids": row, "labels": row} for row in torch.randint(24, (64, 8))]


def names_by_algorithm(model):
    names = {"sinkhorn": set(), "muon": set(), "adamw": set()}
    for route in Hybrid(model).routing():
        names[route.algorithm].add(route.parameter.removeprefix("transformer."))
    return names


@pytest.mark.filterwarnings("error:.*(no Hessian|no statistics|lr_scheduler.step)")
@pytest.mark.parametrize(
    "arguments",
    [{}, dict(gradient_accumulation_steps=2, bf16=True)],
    ids=["plain", "accumulated, bf16"],
)
@pytest.mark.parametrize("optimizer", ["AdamW", "SophiaG", "Hybrid", "Hadron"])
def test_a_resumed_run_has_the_same_losses(example, dataset, optimizer, arguments):
    whole, resumed = example.whole_and_resumed(
        "tiny", dataset, optimizer, steps=12, use_cpu=True, **arguments
    )
    assert resumed == {step: whole[step] for step in range(7, 13)}


@pytest.mark.parametrize("optimizer", ["AdamW", "SophiaG", "Hybrid", "Hadron"])
def test_those_losses_depend_on_the_optimizers_checkpoint(example, dataset, optimizer, monkeypatch):
    monkeypatch.setattr(getattr(example, optimizer), "load_state_dict", lambda *_: None)
    whole, resumed = example.whole_and_resumed("tiny", dataset, optimizer, steps=6, use_cpu=True)
    assert resumed[4] == whole[4] and resumed[6] != whole[6]


@pytest.mark.parametrize(
    ("kind", "changes", "head"),
    [
        ("GPT2LMHeadModel", {}, set()),
        ("GPT2LMHeadModel", dict(tie_word_embeddings=False), {"lm_head.weight"}),
        ("GPT2ForSequenceClassification", {}, {"score.weight"}),
        ("GPT2Model", {}, set()),
    ],
    ids=["tied", "untied", "classifier", "no head"],
)
def test_hybrid_routes_gpt2(kind, changes, head):
    model = tiny_gpt2(kind, **changes)
    names = names_by_algorithm(model)
    assert names["sinkhorn"] == {"wte.weight", "wpe.weight"} | head
    layers = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    assert names["muon"] == {f"h.0.{layer}.weight" for layer in layers}
    assert len(names["adamw"]) == sum(param.ndim == 1 for param in model.parameters())


def test_hybrid_updates_conv1d_as_it_would_a_linear():
    torch.manual_seed(0)
    conv1d, linear = transformers.pytorch_utils.Conv1D(12, 4), torch.nn.Linear(4, 12)
    linear.load_state_dict({"weight": conv1d.weight.T, "bias": conv1d.bias})
    inputs = torch.randn(32, 4)
    for layer in (conv1d, linear):
        layer(inputs).sin().sum().backward()
        Hybrid(layer, lr=0.1, routing={"weight": "muon"}).step()
    torch.testing.assert_close(conv1d.weight.T, linear.weight, atol=2e-3, rtol=0)


@pytest.mark.parametrize("muon", [dict(adjust_lr_fn="original"), dict(heads=2)])
def test_hybrid_refuses_settings_that_would_misread_conv1d(muon):
    with pytest.raises(ValueError, match=r"c_attn.weight.*stored as \(in, out\)"):
        Hybrid(tiny_gpt2(), muon=muon)


@pytest.mark.parametrize("name", exported_optimizers())
def test_the_trainer_can_build_any_optimizer(name, dataset):
    model, factory = tiny_gpt2(), exported_optimizers()[name]
    settings = {"lr": 0.01, **factory.keywords}
    if hasattr(factory.func, "attach"):
        settings["model"] = model
    elif name in MATRICES_ONLY:
        settings["params"] = [param for param in model.parameters() if param.ndim == 2]
    arguments = transformers.TrainingArguments("out", max_steps=2, use_cpu=True, report_to="none")
    trainer = transformers.Trainer(
        model, arguments, train_dataset=dataset, optimizer_cls_and_kwargs=(factory.func, settings)
    )
    trainer.train()
    assert trainer.optimizer.optimizer.global_step == 2
    assert not torch.equal(model.lm_head.weight, tiny_gpt2().lm_head.weight)


def test_a_packed_model_is_saved_and_loaded(tmp_path):
    model = tiny_gpt2()
    optimizer = Hybrid(model, packed=True)
    tokens = torch.randint(24, (4, 8))
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        type(model).from_pretrained(tmp_path).state_dict(), model.state_dict()
    )


def test_the_callback_logs_statistics_beside_the_loss_and_warns_of_a_stall(dataset):
    from static_optim.callbacks.hugging_face import LogStatistics

    model = tiny_gpt2()
    arguments = transformers.TrainingArguments(
        "out", max_steps=6, logging_steps=3, max_grad_norm=0, report_to="none", use_cpu=True
    )
    optimizer = Hybrid(model, statistics=True, skip_nonfinite=True)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=dataset, optimizers=(optimizer, None)
    )
    trainer.add_callback(LogStatistics(trainer, patience=4))
    model.transformer.ln_f.bias.register_hook(lambda grad: grad * torch.nan)
    with pytest.warns(
        match=r"last 4 steps were skipped. The gradients of transformer.ln_f.bias are"
    ):
        trainer.train()
    history = trainer.state.log_history
    assert [entry["step"] for entry in history if "loss" in entry] == [3, 6]
    ours = [entry for entry in history if "skipped_steps" in entry]
    assert [entry["skipped_steps"] for entry in ours] == [3, 6]
    assert ours[-1]["grad_norm/transformer.wte.weight"] > 0
