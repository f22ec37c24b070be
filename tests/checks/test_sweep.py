"""`static-optim sweep`, on as much as a CPU has time for."""

import json
import os
from pathlib import Path

import pytest
import torch

import static_optim
from static_optim.authoring import NON_NEGATIVE, State
from static_optim_checks import Kind, check, exported_optimizers, lockstep, sweep
from static_optim_checks.cli import main
from static_optim_checks.models import MODELS, built_in
from static_optim_checks.subject import Subject
from static_optim_checks.workload import small_network
from tests.support import DEVICE


class Remembering(static_optim.Optimizer):
    """Its state reads the old weight, and the weight never reads its state."""

    ranges = {"lr": NON_NEGATIVE}

    def __init__(self, params, lr=0.1, **options):
        super().__init__(params, {"lr": lr}, **options)

    @staticmethod
    def declare(param, group):
        return {"last": State(), "first": State("param")}

    @staticmethod
    def rule(param, grad, state, hp):
        new = param - hp["lr"] * grad.sign()
        return new, {"last": param + 0.5 * state["last"], "first": state["first"] - new + param}


class WrongWhenCompiled(Remembering):
    """From its third step on, and in nothing that the weights would show."""

    def step(self):
        super().step()
        if torch.compiler.is_compiling():
            (state, *_) = self.state.values()
            state["last"].mul_(torch.where(self.global_step > 2, 1.01, 1.0))


class Crashing(Remembering):
    def step(self):
        raise RuntimeError("out of luck")


class CrowdedOut(Remembering):
    """It finds no memory for as long as a file exists, and deletes that file."""

    def __init__(self, params):
        if (crowd := Path(os.environ["CROWD"])).exists():
            crowd.unlink()
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 64.00 MiB.")
        super().__init__(params)


class TooLarge(Remembering):
    def step(self):
        raise RuntimeError("CUDA error: out of memory")


def outcomes(capsys, arguments, status=0):
    assert main(["sweep", "--json", "--device", DEVICE, *arguments.split()]) == status
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_each_case_gets_a_verdict_and_a_failure_ends_none_of_the_others(capsys):
    names = f"{__name__}:Crashing {__name__}:WrongWhenCompiled Sinkhorn"
    settings = "--option none --model experts --shrink 16 --backend compile --steps 3 --jobs 1"
    crashing, wrong, right = outcomes(capsys, f"{names} {settings}", status=1)
    assert (crashing["verdict"], crashing["detail"]) == ("FAILS", "RuntimeError: out of luck")
    assert wrong["verdict"] == "FAILS"
    assert wrong["detail"].startswith("state['last'] off by 1.0e-02 at step 3")
    assert right["verdict"] == "agrees"


def test_a_case_fails_for_lack_of_memory_only_if_it_does_so_alone(capsys, monkeypatch, tmp_path):
    (crowd := tmp_path / "crowd").touch()
    monkeypatch.setenv("CROWD", str(crowd))
    names = f"{__name__}:CrowdedOut {__name__}:TooLarge"
    settings = "--option none --model experts --shrink 16 --backend compile --steps 1 --jobs 2"
    crowded_out, too_large = outcomes(capsys, f"{names} {settings}", status=1)
    assert not crowd.exists() and crowded_out["verdict"] == "agrees"
    assert too_large["verdict"] == "FAILS" and "out of memory" in too_large["detail"]


@pytest.mark.parametrize(
    ("name", "options", "model"),
    [
        (f"{__name__}:Remembering", "none", "gpt2"),
        ("ScheduleFreeAdamW", "skip_nonfinite", "llama"),
        ("Lamb", "cautious+max_grad_norm", "resnet"),
        ("AdamW", "int8_state+bfloat16_weights", "experts"),
        pytest.param("NorMuon", "none", "experts", marks=pytest.mark.gpu),  # a router of low rank
        # These are dithered in kernels that go by tiles, and by rows.
        pytest.param("AdamW", "int8_state", "resnet", marks=pytest.mark.gpu),
        pytest.param("Sinkhorn", "int8_state+bfloat16_weights", "experts", marks=pytest.mark.gpu),
    ],
)
def test_inductor_agrees_with_eager_on_real_shapes(name, options, model):
    shrink = 1 if DEVICE == "cuda" else 16
    outcome = sweep.examine(DEVICE, "inductor", 6, shrink, sweep.Case(name, options, model))
    assert outcome.verdict == "agrees", outcome.detail


def test_an_option_that_an_optimizer_cannot_take_is_refused_with_the_reason():
    case = sweep.Case("ScheduleFreeAdamW", "cautious", "experts")
    outcome = sweep.examine("cpu", "compile", 3, 16, case)
    assert outcome.verdict == "refused" and "cautious=True would have no effect" in outcome.detail


def test_bases_are_compared_by_what_they_make_of_the_factor():
    factor, identity = torch.diag(torch.tensor([1.0, 1.0, 4.0]))[None], torch.eye(3)[None]
    turn = torch.tensor([[0.6, 0.8], [-0.8, 0.6]])
    within, across = (
        torch.block_diag(*blocks)[None] for blocks in ((turn, torch.ones(1)), (torch.ones(1), turn))
    )
    exact = lockstep.approximation(factor, identity)
    torch.testing.assert_close(lockstep.approximation(factor, within), exact)
    for wrong in (across, 1.1 * identity):
        assert torch.dist(lockstep.approximation(factor, wrong), exact) > 0.1 * exact.norm()


@pytest.mark.parametrize("size", [1e-4, 1e-2, 1.0])  # of the update, beside a decay of 0.01
def test_a_cautious_decay_may_differ_only_where_the_update_is_nearly_0(size):
    before, update = torch.randn(2, 50, dtype=torch.float64)
    update[0] = 1e-5
    rounded = torch.cat([-update[:1], update[1:]])

    def stepped(update, decays):
        return before * (1 - 0.01 * decays.double()) - size * update

    def error(weight):
        return lockstep.weight_error(weight, stepped(update, update * before > 0), before, 0.01)

    assert error(stepped(rounded, rounded * before > 0)) < 1e-3
    for wrong in (before != 0, before == 0, update * before < 0, update > 0):
        assert error(stepped(update, wrong)) > 3e-3


def test_no_compiled_step_holds_a_foreach_operator():
    """Inductor fuses those without regard to the order of reads and writes."""
    names = []

    def backend(graph, inputs):
        names.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    for name in ("AdamW", "Lamb", "ScheduleFreeAdamW"):
        factory = exported_optimizers()[name]
        subject = Subject(factory, {"max_grad_norm": 1.0}, small_network(), 3)
        optimizer = subject.new_optimizer(model := subject.new_model())
        subject.workload.loss(model, subject.new_batch()).backward()
        torch.compile(optimizer.step, backend=backend, fullgraph=True)()
    assert len(names) > 100 and not [name for name in names if "foreach" in name]


@pytest.mark.parametrize(
    ("name", "weights"),
    [("gpt2", 67_736_832), ("llama", 60_821_504), ("resnet", 5_418_792), ("experts", 23_078_912)],
)
def test_the_workloads_have_real_sizes(name, weights):
    with torch.device("meta"):
        assert sum(param.numel() for param in MODELS[name]().model.parameters()) == weights


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweep Sgd", "neither an optimizer of ours"),
        ("sweep --option careful", "'careful' is none of"),
        ("sweep --device cuda:99", "There is no device cuda:99"),
        ("sweep --jobs 0", "at least 1"),
    ],
)
def test_bad_input(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


def test_the_validator_refuses_a_device_that_it_cannot_use():
    with pytest.raises(ValueError, match="must be cpu, cuda"):
        check(static_optim.SGD, device="xla")


@pytest.mark.gpu
def test_the_validator_trains_a_built_in_model_on_the_gpu(capsys):
    command = "check static_optim:SGD --device cuda --model experts --backend inductor --steps 3"
    assert main(command.split()) == 0, capsys.readouterr().out


@pytest.mark.gpu
def test_the_validator_finds_faults_and_random_numbers_on_the_gpu():
    report = check(torch.optim.SGD, arguments={"momentum": 0.9}, device="cuda", steps=3)
    assert report.findings[0].kind is Kind.LAZY_STATE
    model, batch, loss = built_in("experts", 16)
    workload = torch.nn.Sequential(torch.nn.Dropout(), model), batch, loss
    report = check(static_optim.SGD, workload=workload, device="cuda", steps=3)
    assert report.ok and any("draws random numbers" in note for note in report.notes)
