"""The `inductor` backend, which generates and runs C++."""

import pytest
import torch

import static_optim
from static_optim_checks import Kind, MissingBackendError, check, installed_backends
from static_optim_checks.workload import small_network


def test_one_of_ours_is_static_and_each_backend_has_a_cost():
    report = check(static_optim.AdamW, backends=["compile", "inductor"], steps=4)
    assert report.ok, str(report)
    assert report.compiles == {"compile": 1, "inductor": 1}
    for cost in report.costs["compile"], report.costs["inductor"]:
        assert cost.operations > 10
        assert cost.compile_seconds > cost.step_seconds > 0


@pytest.mark.skipif(not "2.9" <= torch.__version__ < "2.14", reason="only these are known to crash")
def test_a_crash_of_inductors_is_found_with_its_reason():
    model, batch, loss = small_network(bias=False)
    workload = model.bfloat16(), tuple(part.bfloat16() for part in batch), loss
    arguments = {"skip_nonfinite": True}
    with torch._dynamo.config.patch(suppress_errors=True):  # which must not hide it
        report = check(
            static_optim.Sinkhorn,
            backends="inductor",
            arguments=arguments,
            workload=workload,
            steps=3,
        )
    (finding,) = report.findings
    assert (finding.kind, finding.backend) == (Kind.ERROR, "inductor")
    assert "torch/_inductor" in finding.message and "KeyError: 'buf" in finding.message


def test_it_needs_a_cpp_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "inductor" not in installed_backends()
    with pytest.raises(MissingBackendError, match="no no-such-compiler"):
        check(static_optim.SGD, backends="inductor")
