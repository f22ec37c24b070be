"""A static optimizer in plain torch, and variants of it with one fault each.

A faulty line ends in a comment that names the findings due on it.
"""

import inspect
import re

import torch


class Clock:
    def __init__(self):
        self.calls = 0


class Static(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": torch.tensor([lr])})
        self.clock = Clock()
        for param in self.param_groups[0]["params"]:
            self.state[param]["velocity"] = torch.zeros(param.shape).to(param.device)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                self.update(param, self.state[param], group["lr"].to(param.device))

    def update(self, param, state, lr):
        state["velocity"].copy_(0.9 * state["velocity"] + self.direction(param.grad, state))
        param.sub_(lr * state["velocity"])

    def direction(self, grad, state):
        return grad


class LazyState(Static):
    def direction(self, grad, state):
        if "total" not in state:
            state["total"] = torch.ones_like(grad)  # lazy-state
        return grad * state["total"]


class ReplacedState(Static):
    def update(self, param, state, lr):
        state["velocity"] = 0.9 * state["velocity"] + param.grad  # lazy-state
        param.sub_(lr * state["velocity"])


class Branch(Static):
    def direction(self, grad, state):
        if grad.norm() > 1e-3:  # branch
            return grad / 2
        return grad


class HostRead(Static):
    def direction(self, grad, state):
        norm = grad.norm().item()  # host-read
        return grad / (norm + 1)


class ListRead(Static):
    def direction(self, grad, state):
        first = grad.flatten()[:1].long().tolist()  # host-read
        return grad + first[0]


class DynamicShape(Static):
    def direction(self, grad, state):
        large = grad[state["velocity"] >= 0]  # dynamic-shape
        return grad / (large.abs().sum() + 1)


class GraphBreak(Static):
    def direction(self, grad, state):
        print(end="")  # graph-break
        return grad


class PythonCounter(Static):
    def direction(self, grad, state):
        calls = self.clock.calls = self.clock.calls + 1  # recompile
        return grad / len(range(calls))  # A range needs the very number, so each step is new.


class WarmUp(Static):
    """Its rate is a Python float, which starts at zero."""

    def update(self, param, state, lr):
        rate = float(self.param_groups[0]["lr"])
        param.sub_(rate * param.grad)  # recompile


class Fallback(Static):
    def direction(self, grad, state):
        return grad - grad.median()  # cpu-fallback


class BackendDependent(Static):
    def update(self, param, state, lr):
        traced = torch.compiler.is_compiling() or param.device.type != "cpu"
        state["velocity"].copy_(param.grad * (1.01 if traced else 1.0))  # mismatch
        param.sub_(lr * state["velocity"])


class Crash(Static):
    def direction(self, grad, state):
        return grad * state["missing"]  # error


def failing_model():
    """A workload that any optimizer accepts and that fails at once, before any compile."""
    return torch.nn.Linear(2, 2, bias=False), torch.ones(3), lambda model, batch: model(batch).sum()


def planted_line(optimizer_class):
    """The kind, file and line of the fault that a class marks."""
    lines, first = inspect.getsourcelines(optimizer_class)
    for number, line in enumerate(lines, first):
        if mark := re.search(r"# ([a-z-]+)$", line):
            return mark[1], __file__, number
    raise ValueError(f"{optimizer_class.__name__} marks no line")


def found_lines(report):
    return [(f.kind.value, f.location.file, f.location.line) for f in report.findings]
