"""A small language model, and the two groups that trainers usually make."""

import torch


def tiny_gpt2(**changes):
    import transformers

    torch.manual_seed(0)
    sizes = dict(vocab_size=24, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    no_dropout = dict(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    config = transformers.GPT2Config(
        **sizes | changes, **no_dropout, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def two_groups(model):
    matrices = [param for param in model.parameters() if param.ndim > 1]
    vectors = [param for param in model.parameters() if param.ndim < 2]
    return [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]


def loss_of(model, seed):
    tokens = torch.randint(24, (4, 8), generator=torch.Generator().manual_seed(seed))
    return model(input_ids=tokens, labels=tokens).loss


# The gradient of attention's key bias is rounding noise, which a small eps would blow up.
ADAMW = dict(lr=0.01, eps=1e-4)
