"""Bad input is refused by name, before anything changes."""

import pytest
import torch
from torch import nn

from static_optim import ASGD, SGD, AdamW, Lamb, Muon, Sinkhorn, SophiaG
from tests.support import assert_identical, on_path, parameters, set_gradients, snapshot

NAN, INF = float("nan"), float("inf")
SETTINGS = [
    (SGD, "momentum", -0.1),
    (SGD, "lr", "0.1"),
    (AdamW, "betas", (0.9, 1.0)),
    (AdamW, "betas", (0.9,)),
    (AdamW, "eps", NAN),
    (AdamW, "lr", torch.tensor(-1.0)),
    (ASGD, "t0", INF),
    (Lamb, "min_coeff", 11),
    (SophiaG, "bs", 0),
    (SophiaG, "eps", 0),
    (SophiaG, "hessian_interval", 0),
    (Sinkhorn, "steps", 4),
    (Sinkhorn, "steps", 3.0),
    (Sinkhorn, "eps", 0),
    (Sinkhorn, "tau", -1),
    (Muon, "adjust_lr_fn", "other"),
    (Muon, "heads", 2),
    (Muon, "ns_coefficients", (1, NAN, 2)),
]


@pytest.mark.parametrize(("algorithm", "key", "value"), SETTINGS)
def test_a_bad_setting_is_refused_as_an_argument_and_in_a_group(algorithm, key, value):
    required = {"bs": 8} if algorithm is SophiaG else {}
    first, second = parameters()
    with pytest.raises(ValueError, match=key):
        algorithm([second], **required | {key: value})
    with pytest.raises(ValueError, match=key):
        algorithm([{"params": [second], key: value}], **required)

    optimizer = algorithm([first], **required)
    with pytest.raises(ValueError, match=key):
        optimizer.add_param_group({"params": [second], key: value})
    assert len(optimizer.param_groups) == len(optimizer.state) == 1


@pytest.mark.parametrize(
    "option",
    [
        {"max_grad_norm": 0},
        {"max_grad_norm": NAN},
        {"state_dtype": torch.float16},
        {"backend": "cuda"},
        {"differentiable": True},
        {"learning_rate": 0.1},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        AdamW(parameters(), **option)


def test_sinkhorn_refuses_weight_decay():
    with pytest.raises(ValueError, match="weight_decay must be 0"):
        Sinkhorn([{"params": parameters(), "weight_decay": 0.1}])


@pytest.mark.parametrize(
    ("algorithm", "tensor", "cause"),
    [
        (AdamW, torch.ones(2, dtype=torch.int64), "int64"),
        (AdamW, torch.ones(2, dtype=torch.complex64), "complex64"),
        (Sinkhorn, torch.ones(2), r"\(2,\)"),
        (Sinkhorn, torch.ones(0, 2), r"\(0, 2\)"),
        (Muon, torch.ones(2), "Give it to AdamW"),
        (Muon, torch.ones(2, 2, 2), "stacked=True"),
    ],
)
def test_a_parameter_that_cannot_be_updated_is_named(algorithm, tensor, cause):
    with pytest.raises(ValueError, match=f"parameter 'odd'.*{cause}"):
        algorithm([("fine", parameters()[0]), ("odd", tensor)])


@pytest.mark.parametrize("path", ["eager", "compiled", "triton"])
def test_a_sparse_gradient_is_refused(path):
    params = parameters()
    optimizer, step = on_path(path, AdamW, params)
    set_gradients(params, 0)
    params[1].grad = params[1].grad.to_sparse()
    before = snapshot(optimizer)
    with pytest.raises(Exception, match="parameter 1 of group 0 has a sparse gradient"):
        step()
    assert_identical(snapshot(optimizer), before)


def test_forcing_the_kernels_says_why_they_cannot_run():
    with pytest.raises(ValueError, match=r"parameter 0 of group 0.*float64"):
        AdamW(parameters(dtype=torch.float64), backend="triton")


def test_a_gradient_left_from_another_shape_is_refused():
    param = nn.Parameter(torch.ones(2))
    optimizer = SGD([param])
    param.grad = torch.ones(2)
    param.data = torch.ones(200)
    with pytest.raises(ValueError, match="gradient of parameter 0 of group 0 has another shape"):
        optimizer.step()
