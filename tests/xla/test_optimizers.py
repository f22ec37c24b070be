"""Every exported optimizer on XLA's CPU device."""

import copy
import io
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch_xla
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR
from torch_xla.core import xla_model

import static_optim
from static_optim.authoring import wrap
from static_optim_checks import Workload, assert_static
from static_optim_checks.holdings import tensors_among
from static_optim_checks.subject import Training
from static_optim_checks.workload import small_network
from tests.rules.examples import (
    EVERY_OPTION,
    WATCHING,
    CautiousHadronForMatrices,
    EveryPrimitive,
    Hyperball,
    RowNormalisedMuon,
    one_matrix,
)
from tests.xla.common import (
    IN_FLOAT32,
    OPTIMIZERS,
    assert_matches_eager,
    compiles,
    subject_of,
    train,
)

TAKE_A_MODEL = [name for name in OPTIMIZERS if subject_of(name, 3).takes_model]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_is_static(name):
    assert_static(OPTIMIZERS[name], backends="xla")


class EveryLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4)
        self.convolution = nn.Conv2d(4, 4, (2, 1), groups=2)
        self.norm = nn.LayerNorm(4)
        self.head = nn.Linear(4, 7)

    def forward(self, tokens):
        features = self.convolution(self.embedding(tokens).movedim(-1, 1)).movedim(1, -1)
        return self.head(self.norm(features))


@pytest.mark.parametrize("name", TAKE_A_MODEL)
def test_is_static_on_every_kind_of_layer(name):
    def loss(model, tokens):
        return nn.functional.cross_entropy(model(tokens).flatten(0, 2), tokens[:, 1:].flatten())

    torch.manual_seed(0)
    workload = Workload(EveryLayer(), torch.randint(7, (8, 3, 3)), loss)
    arguments = IN_FLOAT32.get(name)
    assert_static(OPTIMIZERS[name], backends="xla", workload=workload, arguments=arguments, steps=4)


def test_a_tied_weight_is_updated_once():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False))
    model[1].weight = model[0].weight
    workload = Workload(model, torch.arange(5), lambda model, tokens: model(tokens).sin().sum())
    # Untied, each copy gets half the gradient. SGD shows that, and AdamW divides it out.
    for algorithm in (static_optim.AdamW, static_optim.SGD):
        assert_static(algorithm, backends="xla", workload=workload, steps=3)


def test_clipping_and_skipping_are_static():
    options = {"max_grad_norm": 0.01, "skip_nonfinite": True}
    assert_static(static_optim.SGD, backends="xla", arguments={"lr": 1.0, **options})


def test_a_step_with_an_infinite_gradient_changes_nothing():
    param = nn.Parameter(torch.ones(5).to("xla"))
    optimizer = static_optim.AdamW([param], skip_nonfinite=True)
    with compiles(at_most=1):
        for value in (torch.inf, 1.0, torch.nan):
            param.grad = torch.full((5,), value).to("xla")
            optimizer.step()
            torch_xla.sync()
    assert (optimizer.global_step.item(), optimizer.skipped_steps.item()) == (1, 2)
    torch.testing.assert_close(param.cpu(), torch.full((5,), 1 - 1e-3 * 1e-2 - 1e-3))


def hand_over(source, target):
    """Move weights and optimizer state through a file, as between two processes."""
    file = io.BytesIO()
    xla_model.save([source.model.state_dict(), source.optimizer.state_dict()], file)
    file.seek(0)
    weights, state = torch.load(file, weights_only=True)
    target.model.load_state_dict(weights)
    target.optimizer.load_state_dict(state)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_moves_to_xla_and_back_and_no_value_recompiles_it(name):
    subject = subject_of(name, steps=6)
    first, middle, last = Training(subject), Training(subject, "xla"), Training(subject)
    middle.step = partial(xla_model.optimizer_step, middle.optimizer)
    untrained = copy.deepcopy(first.optimizer.state_dict())
    train(first, range(2))
    hand_over(first, middle)
    with compiles(at_most=1):
        train(middle, range(2, 4))
    hand_over(middle, last)
    train(last, range(4, 6))
    assert_matches_eager(last)

    # XLA compiles a lone 0 or 1 into the graph, and merges inputs that are equal.
    checkpoint = last.optimizer.state_dict()
    for state in checkpoint["state"].values():
        state["step"] = torch.tensor([1_000_000])
    with compiles(at_most=0):
        middle.optimizer.load_state_dict(checkpoint)
        for lr in (0.0, 1e-8, 1e-6, 1.0):
            for group in middle.optimizer.param_groups:
                group["initial_lr"] = lr
            train(middle, [2])  # The schedule's factor is 1 there.
    assert all(state["step"].item() == 1_000_004 for state in middle.optimizer.state.values())

    # It also merges divisors, so two small guards against 0 / 0 can underflow together.
    middle.model.load_state_dict(first.model.state_dict())
    middle.optimizer.load_state_dict(untrained)
    middle.batch = tuple(torch.zeros(part.shape).to("xla") for part in middle.batch)
    with compiles(at_most=0):
        train(middle, range(3))
    assert all(t.isfinite().all() for t in tensors_among(middle.values()).values())


def test_one_cycle_and_a_decay_set_by_hand_take_effect_in_one_graph():
    def run(optimizer_class, device):
        param = nn.Parameter(torch.linspace(-1, 1, 13).to(device))
        optimizer = optimizer_class([param])
        scheduler = OneCycleLR(optimizer, max_lr=0.1, total_steps=8)
        for step in range(8):
            optimizer.param_groups[0]["weight_decay"] = step / 4
            optimizer.zero_grad()
            param.sin().sum().backward()
            optimizer.step()
            scheduler.step()
            torch_xla.sync()
        return param

    with compiles(at_most=1):
        param = run(static_optim.AdamW, "xla")
    torch.testing.assert_close(param.cpu(), run(torch.optim.AdamW, "cpu"))


def test_state_follows_a_model_that_is_moved_to_xla_later():
    training = Training(subject_of("Lamb", steps=4))
    train(training, range(2))
    training.model.to("xla")  # This makes new parameters, of which the optimizer is not told.
    training.batch = training.subject.new_batch("xla")
    train(training, range(2, 4))
    assert training.optimizer.global_step.is_xla
    assert_matches_eager(training)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_updates_to_half_precision_weights_do_not_round_away(dtype):
    param = nn.Parameter(torch.ones(4096, dtype=dtype).to("xla"))
    param.grad = torch.ones(4096, dtype=dtype).to("xla")
    optimizer = static_optim.SGD([param], lr=1e-4)
    with compiles(at_most=1):
        for _ in range(1000):
            optimizer.step()
            torch_xla.sync()
    assert param.cpu().float().mean().item() == pytest.approx(0.9, abs=0.01)


def test_the_shards_of_xlas_own_fsdp_are_refused_where_a_norm_is_needed():
    from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

    model = XlaFullyShardedDataParallel(
        torch.nn.Linear(4, 4).to("xla"),
        sharding_world_size=2,
        sharding_rank=0,
        sharding_groups=[[0, 1]],
    )
    assert static_optim.AdamW(model.parameters()).paths()
    for name, options in (("Lamb", {}), ("AdamW", dict(max_grad_norm=1.0))):
        with pytest.raises(ValueError, match="shards of XlaFullyShardedDataParallel"):
            getattr(static_optim, name)(model.parameters(), **options)


def test_the_slices_of_xlas_zero_are_refused_where_a_whole_tensor_is_needed():
    from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

    def built(name, ranks=(0, 1), **options):
        params = torch.nn.Linear(8, 16, bias=False).to("xla").parameters()
        sharding = dict(grad_clipping=False, sharding_groups=[list(ranks)])
        return ZeroRedundancyOptimizer(params, getattr(static_optim, name), **sharding, **options)

    assert built("AdamW").base_optimizer.paths() and built("Muon", [0]).base_optimizer.paths()
    for name in ("Muon", "Lamb", "Adafactor", "AdamW"):
        with pytest.raises(ValueError, match="torch_xla's ZeroRedundancyOptimizer"):
            built(name, **dict(max_grad_norm=1.0) if name == "AdamW" else {})


def test_a_state_dict_from_before_training_stays_as_it_was():
    training = Training(subject_of("AdamW", steps=2), "xla")
    initial = training.optimizer.state_dict()
    train(training, range(2))
    assert not initial["state"][0]["exp_avg"].cpu().any()
    training.optimizer.load_state_dict(initial)
    assert training.optimizer.global_step.cpu() == 0


@pytest.mark.parametrize("algorithm", [RowNormalisedMuon, EveryPrimitive])
def test_a_users_rule_with_primitives_is_static(algorithm):
    assert_static(algorithm, backends="xla", workload=small_network(bias=False), steps=4)


def test_a_wrapped_hybrid_of_hadron_and_adamw_is_static():
    assert_static(CautiousHadronForMatrices, backends="xla", steps=4)


def test_muons_options_and_the_masks_are_static():
    assert_static(
        static_optim.NorMuon, arguments=EVERY_OPTION, workload=one_matrix(), backends="xla"
    )


def test_schedule_free_adamw_shows_its_average_and_takes_it_back():
    runs = []
    for device in ("cpu", torch_xla.device()):
        weight = nn.Parameter(torch.linspace(-1, 1, 6).to(device))
        optimizer, seen = static_optim.ScheduleFreeAdamW([weight], lr=0.1), []
        for switch in (optimizer.eval, optimizer.train):
            for _ in range(3 * (switch == optimizer.eval)):
                weight.grad = weight.detach() - 2
                optimizer.step()
                torch_xla.sync()
            switch()
            seen.append(weight.detach().cpu().clone())
        runs.append(seen)
    torch.testing.assert_close(*runs)
    assert not torch.allclose(*runs[1])


@pytest.mark.parametrize("algorithm", [wrap(static_optim.AdamW, Hyperball), static_optim.Hybrid])
def test_parts_are_static(algorithm):
    assert_static(algorithm, arguments=WATCHING, backends="xla")


def test_statistics_and_the_average_are_those_of_the_cpu():
    found = []
    for device in ("cpu", torch_xla.device()):
        subject = subject_of("Lamb", 3)
        training = Training(replace(subject, arguments=dict(lr=0.1, **WATCHING)), device)
        train(training, range(3))
        with training.optimizer.averaged():
            averages = [param.detach().cpu().clone() for param in training.model.parameters()]
        found.append([*averages, *training.optimizer.statistics().values()])
    torch.testing.assert_close(*found, check_device=False)
