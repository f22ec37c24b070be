import pytest
import torch
from torch import nn

from static_optim import KFAC, Hadron
from tests.curvature.common import assert_identical, batch, both, loss_of, network, snapshot, train


def test_every_module_with_parameters_is_accounted_for():
    model = nn.ModuleDict(
        {
            "embedding": nn.Embedding(50_000, 4),
            "attention": nn.MultiheadAttention(4, 2),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            "frozen": nn.Linear(4, 4).requires_grad_(False),
            "foreign": nn.Linear(4, 4),
            "grouped": nn.Conv2d(4, 6, 3, groups=2),
            "head": nn.Linear(4, 50_000, bias=False),
        }
    )
    model["head"].weight = model["embedding"].weight
    optimizer = KFAC([p for name, p in model.named_parameters() if "foreign" not in name])
    optimizer.attach(model)
    reports = {name: (used, reason) for name, used, reason in optimizer.layers()}
    assert reports == {
        "embedding": (True, "it shares the weight of 'head'"),
        "attention": (False, "MultiheadAttention is not a Linear or a Conv2d"),
        "attention.out_proj": (False, "MultiheadAttention uses its weight without calling it"),
        "normed": (False, "its weight is computed from other parameters"),
        "normed.parametrizations.weight": (
            False,
            "ParametrizationList is not a Linear or a Conv2d",
        ),
        "frozen": (False, "its weight is frozen"),
        "foreign": (False, "its weight is not in the optimizer"),
        "grouped": (True, "input factor of size 19; output factor of size 3"),
        "head": (True, "input factor of size 4; output factor of size 50000, diagonal"),
    }


@both
def test_a_head_tied_to_the_embedding_has_one_state_and_learns(algorithm):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 12, bias=False))
    model[1].weight = model[0].weight
    optimizer = algorithm(model, lr=0.1, kl_clip=0.1, max_factor_size=10)
    tokens, losses = torch.arange(12), []
    for _ in range(60):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(model(tokens), tokens.roll(1)))
        losses[-1].backward()
        optimizer.step()
    (state,) = optimizer.state.values()
    assert state["step"] == 60
    assert losses[-1] < losses[0] / 4


@both
def test_gpt2s_conv1d_is_a_transposed_linear(algorithm):
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D(7, 3).double()
    linear = nn.Linear(3, 7).double()
    linear.load_state_dict({"weight": conv1d.weight.T, "bias": conv1d.bias})
    for model in (conv1d, linear):
        train(model, algorithm(model, lr=0.03, TCov=1), 3, shape=(4, 5, 3))
    torch.testing.assert_close((conv1d.weight.T, conv1d.bias), (linear.weight, linear.bias))


def test_a_frozen_bias_is_left_out_of_the_factor():
    model = nn.Linear(3, 2).double()
    bias = model.bias.requires_grad_(False).clone()
    optimizer = KFAC(model)
    train(model, optimizer, 2, shape=(4, 3))
    assert optimizer.state[model.weight]["input_factor"].shape == (1, 3, 3)
    assert torch.equal(model.bias, bias)


@pytest.mark.filterwarnings("error")
def test_a_layer_unfrozen_later_is_preconditioned_from_then_on():
    model = network()
    model[0].requires_grad_(False)
    optimizer = Hadron(model, TCov=1)
    train(model, optimizer, 1)
    assert not optimizer.state.get(model[0].weight)
    model[0].requires_grad_(True)
    train(model, optimizer, 1)
    assert not torch.equal(optimizer.state[model[0].weight]["input_factor"][0], torch.eye(9))


@both
def test_a_step_before_attach_says_what_to_do(algorithm):
    model = network()
    optimizer = algorithm(model.parameters())
    loss_of(model, batch(0)).backward()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"call attach\(model\)"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@both
def test_a_model_without_supported_layers_is_refused(algorithm):
    with pytest.raises(ValueError, match=r"no Linear or Conv2d layer.*another optimizer"):
        algorithm(nn.LayerNorm(3))
    with pytest.raises(ValueError, match="Attach the model that they belong to"):
        algorithm(network().parameters()).attach(network())
    with pytest.raises(TypeError, match=r"needs a torch\.nn\.Module"):
        algorithm(network().parameters()).attach(network().parameters())


@both
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("damping", 0.0),
        ("kl_clip", -1.0),
        ("stat_decay", 1.5),
        ("TCov", 0),
        ("TInv", 2.5),
        ("sweeps", 0),
        ("max_factor_size", -1),
        ("solver", "cholesky"),
    ],
)
def test_bad_settings_are_named(algorithm, name, value):
    with pytest.raises(ValueError, match=name):
        algorithm(network(), **{name: value})


@both
def test_many_weights_left_to_plain_sgd_are_named_once(algorithm):
    model = nn.ModuleDict(dict(router=nn.Linear(4, 2), moe=nn.ParameterList([torch.ones(2, 4, 4)])))
    with pytest.warns(UserWarning, match=r"76% of the weights plain SGD.*: moe\.0\.") as caught:
        algorithm(model).attach(model)
    assert len(caught) == 1
