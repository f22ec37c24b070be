"""The Static* classes on the CSX backend: what they lower to, and what their trace computes."""

import contextlib

import cerebras.pytorch as cstorch
import pytest
import torch
from cerebras.pytorch.optim import lr_scheduler, weight_decay_scheduler
from torch import nn

import static_optim
from static_optim import schedules
from static_optim.authoring import wrap
from static_optim.rules.matrices import orthogonalize
from static_optim.rules.primitives import matmul
from static_optim_backends.cerebras import (
    StaticAdamW,
    StaticHadron,
    StaticSGD,
    for_cerebras,
    placement,
)
from static_optim_checks import Workload, assert_static
from static_optim_checks.cerebras import cirh, internals, without_cluster
from tests.cerebras.support import (
    FACTORIES,
    batches,
    build,
    decays,
    every_optimizer,
    in_own_process,
    product_types,
    tensors_of,
    values,
    workload_for,
)
from tests.curves import CURVES
from tests.rules.examples import (
    EVERY_OPTION,
    WATCHING,
    CautiousHadronForMatrices,
    EveryPrimitive,
    Hyperball,
    RowNormalisedMuon,
    one_matrix,
)

FORWARD_AND_BACKWARD_PRODUCTS = 5  # of two layers, the first of which needs no input gradient


@every_optimizer
def test_lowers_and_matches_eager(name):
    assert_static(FACTORIES[name], backends="cerebras", steps=3)


def lower(step, batch):
    """The CIRH of `step(batch)`, which returns the loss."""
    with without_cluster() as graphs:
        for on_device in batches(batch, 1):
            cstorch.step_closure(lambda loss: None)(cstorch.trace(step)(on_device))
    return graphs[0]


def compiled_workload(name="AdamW"):
    model, batch, loss = workload_for(name)
    compiled = cstorch.compile(model, internals.lowering_backend("artifacts"))
    return model, batch, lambda batch: loss(compiled, batch)


def plain_step(loss_of, optimizer):
    def step(batch):
        loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


@every_optimizer
@in_own_process
def test_lowers_with_schedulers_loss_scaling_and_sparsity(name):
    model, batch, loss_of = compiled_workload(name)
    cstorch.amp.set_half_dtype("float16")
    optimizer = build(name, model, max_grad_norm=1.0, **WATCHING)
    schedulers = [lr_scheduler.CosineDecayLR(optimizer, 0.1, 0.01, total_iters=9)]
    if decays(optimizer):
        schedulers.append(weight_decay_scheduler.LinearWD(optimizer, 0.1, 0.0, total_iters=9))
    scaler = cstorch.amp.GradScaler("dynamic")
    sparsity = cstorch.sparse.Static(sparsity=0.5)
    model.apply(sparsity)
    optimizer.apply(sparsity)
    carried = tensors_of(dict(model.named_parameters()), optimizer.state_dict())

    names = {}

    def step(batch):
        loss = loss_of(batch)
        cstorch.amp.optimizer_step(loss, optimizer, scaler)
        for scheduler in schedulers:
            scheduler.step()
        names.update(internals.graph_names(cstorch.backend()))
        return loss

    graph = lower(step, batch)
    inputs, outputs = cirh.inputs_and_outputs(graph)
    assert [key for key, tensor in carried.items() if names[id(tensor)] not in outputs] == []
    assert [key for key in inputs if not key.startswith("state.")] == []  # these would have no data
    assert "state.schedulers.0.last_epoch" in outputs
    halves = [kind for kind in product_types(graph) if kind != "f32"]
    newton_schulz = 15 * {"Muon": 2, "NorMuon": 2, "Hadron": 2, "Hybrid": 1}.get(name, 0)
    assert sorted(halves) == ["bf16"] * newton_schulz + ["f16"] * FORWARD_AND_BACKWARD_PRODUCTS
    # All but the products of the model and of K-FAC's hooks go to the wafer, and come back.
    hooks = 4 * (name in ("KFAC", "Hadron"))
    placed = len(product_types(graph)) - FORWARD_AND_BACKWARD_PRODUCTS - hooks
    assert graph.count("cirh.MeshAllGather") == placed
    assert graph.count("cirh.DeviceToDeviceTransfer") > placed or placed == 0


@contextlib.contextmanager
def evaluated(backend):
    """Trace as in a run. Saving then makes Cerebras evaluate the trace, as it does initialisers."""
    cstorch.amp.init()
    backend._impl._is_tracing = True
    with backend.device, cstorch.amp.disable_casts():
        yield
    backend._impl._is_tracing = False


def flat(tensors):
    return torch.cat([tensor.reshape(-1).float() for tensor in tensors.values()])


@every_optimizer
@in_own_process
def test_trace_resumes_survives_an_overflow_and_matches_eager(name):
    model, batch, loss_of = workload_for(name)
    # This device holds 0.99 as a float32. RMSprop's first steps are about 10, and nearly cancel,
    # so it gets an alpha that both sides hold exactly.
    settings = {"alpha": 127 / 128} if name == "RMSprop" else {}
    eager = build(name, model, static=False, **settings)
    eager_step = plain_step(lambda batch: loss_of(model, batch), eager)
    eager_step(batch)
    eager_step(batch)  # so that periodic work is due on the step that overflows
    cstorch.save({"model": model.state_dict(), "optimizer": eager.state_dict()}, "eager.mdl")
    eager.skipped_steps += 1
    before = values(model, eager)
    eager_step(batch)
    after = values(model, eager)

    backend = internals.lowering_backend("artifacts")
    cstorch.backends.csx.debug.drop_data = False
    model = workload_for(name).model
    cstorch.compile(model, backend)
    optimizer = build(name, model, place_products=False)  # only a wafer runs its transfers
    scaler = cstorch.amp.GradScaler("dynamic", init_scale=1024.0)
    saved = cstorch.load("eager.mdl")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    carried = tensors_of(model.state_dict(keep_vars=True), optimizer.state_dict())
    assert list(carried) == list(before)

    with evaluated(backend):
        results = []
        for inputs in (batch[0] * torch.inf, batch[0]):
            loss = loss_of(model, (inputs.to("lazy"), batch[1].to("lazy")))
            cstorch.amp.optimizer_step(loss, optimizer, scaler)
            results.append(flat(carried).detach())
        results = torch.stack(results)  # each saved tensor is evaluated from scratch
    cstorch.save({"results": results}, "results.mdl")
    overflowed, stepped = cstorch.load("results.mdl")["results"].tolist()
    assert overflowed == flat(before).tolist()
    assert stepped == pytest.approx(flat(after).tolist(), rel=1e-4, abs=1e-6)
    # The absolute tolerance would pass a tensor of small numbers, whatever they were.
    parts = torch.tensor(stepped).split([tensor.numel() for tensor in after.values()])
    for part, (key, expected) in zip(parts, after.items(), strict=True):
        assert (part - expected.flatten()).norm() <= 1e-4 * expected.float().norm(), key


@in_own_process
def test_a_setting_that_must_not_move_cannot_be_scheduled():
    model, batch, loss_of = compiled_workload("Sinkhorn")
    optimizer = build("Sinkhorn", model)
    _scheduler = weight_decay_scheduler.ConstantWD(optimizer, 0.1)
    with pytest.raises(ValueError, match="weight_decay must be 0"):
        lower(plain_step(loss_of, optimizer), batch)


@in_own_process
def test_settings_stay_python_values():
    model, batch, loss_of = compiled_workload()
    optimizer = StaticSGD(model.parameters(), lr=0.1)
    before = dict(optimizer.param_groups[0])
    lower(plain_step(loss_of, optimizer), batch)
    assert repr(sorted(optimizer.param_groups[0].items())) == repr(sorted(before.items()))
    assert set(optimizer.state[model[0].weight]) == {"step"}  # a tensor momentum gets a buffer


class Gram(static_optim.SGD):
    @staticmethod
    def rule(param, grad, state, hp):
        return param - hp["lr"] * grad @ grad.mT @ grad, {}


@in_own_process
def test_products_in_a_users_rule_stay_float32():
    model, batch, loss_of = compiled_workload("Muon")
    graph = lower(plain_step(loss_of, for_cerebras(Gram)(model.parameters())), batch)
    assert sorted(product_types(graph)) == ["bf16"] * FORWARD_AND_BACKWARD_PRODUCTS + ["f32"] * 4


@in_own_process
def test_model_and_optimizer_may_be_built_on_the_device():
    backend = internals.lowering_backend("artifacts")
    with backend.device:
        model = nn.Linear(6, 4)
        optimizer = StaticHadron(model, sweeps=1)
    compiled = cstorch.compile(model, backend)
    graph = lower(plain_step(lambda x: compiled(x).float().sum(), optimizer), torch.ones(2, 6))
    assert "state.optimizer.state.0.input_factor" in cirh.inputs_and_outputs(graph)[1]


@in_own_process
def test_state_is_not_created_during_a_run():
    model, batch, loss_of = compiled_workload()
    model[0].requires_grad_(False)
    optimizer = StaticAdamW(model.parameters())

    def unfreeze_and_step(batch):
        model[0].requires_grad_(True)
        return plain_step(loss_of, optimizer)(batch)

    with pytest.raises(RuntimeError, match="needs new state"):
        lower(unfreeze_and_step, batch)


def test_options_lower():
    options = dict(skip_nonfinite=True, state_dtype=torch.bfloat16, maximize=True)
    assert_static(static_optim.Lamb, arguments=options, backends="cerebras", steps=3)


def test_curvature_of_a_convolution_lowers():
    torch.manual_seed(0)
    convolution = nn.Conv2d(2, 4, 2, stride=2, padding=1)
    model = nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    workload = Workload(model, torch.randn(8, 2, 3, 3), lambda m, x: m(x).float().square().mean())
    arguments = {"sweeps": 1}
    assert_static(
        static_optim.KFAC, arguments=arguments, workload=workload, backends="cerebras", steps=3
    )


@pytest.mark.parametrize("algorithm", [RowNormalisedMuon, EveryPrimitive])
def test_a_users_rule_with_primitives_lowers(algorithm):
    assert_static(algorithm, backends="cerebras", workload=workload_for("Muon"), steps=3)


def test_a_wrapped_hybrid_of_hadron_and_adamw_lowers():
    assert_static(CautiousHadronForMatrices, backends="cerebras", steps=3)


@in_own_process
def test_placement_can_be_switched_off():
    model, batch, loss_of = compiled_workload("Muon")
    graph = lower(plain_step(loss_of, build("Muon", model, place_products=False)), batch)
    assert "Mesh" not in graph and "DeviceToDeviceTransfer" not in graph
    assert product_types(graph).count("f32") >= 30


def evaluate(compute):
    """`compute()` on the CSX device, as Cerebras evaluates its trace."""
    backend = internals.lowering_backend("artifacts")
    cstorch.backends.csx.debug.drop_data = False
    with evaluated(backend):
        result = compute()
    cstorch.save({"result": result}, "result.mdl")
    return torch.tensor(cstorch.load("result.mdl")["result"].tolist())


@in_own_process
def test_placed_products_compute_what_the_primitives_do():
    placement._placed = torch.ops.aten.matmul  # without the transfers, which only a wafer runs
    torch.manual_seed(0)
    left, right = torch.randn(3, 6, 6), torch.randn(6, 6)

    def both(left, right):
        return torch.stack([matmul(left, right), orthogonalize(left)])

    def placed():
        with placement.products_on_the_wafer():
            return both(left.to("lazy"), right.to("lazy"))

    actual, expected = evaluate(placed), both(left, right)
    torch.testing.assert_close(actual[0], expected[0])
    assert 1e-4 < (actual[1] - expected[1]).norm() / expected[1].norm() < 0.05


@in_own_process
def test_every_curve_lowers_as_a_setting():
    model, batch, loss_of = compiled_workload()
    curve = schedules.Sequential(CURVES, range(1, len(CURVES)))
    optimizer = StaticAdamW(model.parameters(), lr=curve)
    graph = lower(plain_step(loss_of, optimizer), batch)
    assert "cirh.Cos" in graph and len(cirh.inputs_and_outputs(graph)[1]) >= 4 * 4 + 1


@in_own_process
def test_a_curve_resumes_and_moves_on_in_the_trace():
    curve = schedules.CosineDecay(0.5, 0.1, total_iters=9)
    backend = internals.lowering_backend("artifacts")
    cstorch.backends.csx.debug.drop_data = False
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    eager = static_optim.SGD(model.parameters(), lr=curve)
    eager.global_step.fill_(4)
    saved = eager.state_dict()
    cstorch.compile(model, backend)
    optimizer = StaticSGD(model.parameters(), lr=curve)
    optimizer.load_state_dict(saved)
    with evaluated(backend):
        model.weight.grad = torch.ones(1, 1).to("lazy")
        optimizer.step()
        optimizer.step()
        weight = model.weight.detach() * 1
    cstorch.save({"weight": weight}, "result.mdl")
    assert cstorch.load("result.mdl")["weight"].tolist() == [[pytest.approx(-curve(4) - curve(5))]]


@in_own_process
def test_two_graphs_packing_and_8_bits_are_refused():
    model, _, _ = compiled_workload()
    for option in ("specialize", "packed"):
        with pytest.raises(ValueError, match=f"{option}=True needs"):
            StaticAdamW(model.parameters(), **{option: True})
    with pytest.raises(ValueError, match="Cerebras lowers neither"):
        StaticAdamW(model.parameters(), state_dtype="int8")


def test_muons_options_and_the_masks_lower():
    options = dict(arguments=EVERY_OPTION, workload=one_matrix(), steps=3)
    assert_static(static_optim.NorMuon, backends="cerebras", **options)


@in_own_process
def test_an_average_is_not_put_in_place_of_weights_on_the_wafer():
    optimizer = build("ScheduleFreeAdamW", compiled_workload("ScheduleFreeAdamW")[0])
    with pytest.raises(RuntimeError, match="out of the optimizer's reach"):
        optimizer.eval()


def test_parts_lower_and_match_eager():
    assert_static(
        wrap(static_optim.AdamW, Hyperball), arguments=WATCHING, backends="cerebras", steps=3
    )


@in_own_process
def test_a_step_that_their_scaler_undoes_keeps_the_norms_that_name_the_overflow():
    backend, (model, batch, loss_of) = (
        internals.lowering_backend("artifacts"),
        workload_for("AdamW"),
    )
    cstorch.backends.csx.debug.drop_data = False
    cstorch.compile(model, backend)
    optimizer, scaler = build("AdamW", model, statistics=True), cstorch.amp.GradScaler("dynamic")
    with evaluated(backend):
        loss = loss_of(model, ((batch[0] * torch.inf).to("lazy"), batch[1].to("lazy")))
        cstorch.amp.optimizer_step(loss, optimizer, scaler)
        results = flat(optimizer.statistics()).detach()
    cstorch.save({"results": results}, "results.mdl")
    grads, _, updates = cstorch.load("results.mdl")["results"].reshape(3, -1)
    assert not grads.isfinite().any() and updates.tolist() == [0] * 4
