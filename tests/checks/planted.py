"""A static optimizer in plain torch, and variants of it with one fault each.

A faulty line ends in a comment that names the findings due on it.
"""

import inspect
import re

import torch

from static_optim_checks import Workload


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
        self.clock.calls += 1  # resume
        return grad / len(range(self.clock.calls))  # A range needs the very number.


class CounterInState(Static):
    def __init__(self, params):
        super().__init__(params)
        for state in self.state.values():
            state["count"] = 0

    def direction(self, grad, state):
        state["count"] += 1  # recompile
        correction = 1 - 0.9 ** state["count"]
        return grad / correction


class CounterInAttribute(Static):
    """Dynamo drops this write in some releases, and refuses it in others."""

    count = 0

    def step(self):
        self.count += 1  # resume
        super().step()

    def direction(self, grad, state):
        return grad / self.count


class CounterUnderADecorator(Static):
    """Dynamo cannot add to an optimizer's attribute whose name is part of "_init_group"."""

    t = 0

    @torch.no_grad()
    def step(self):
        self.t += 1  # resume
        super().step()

    def direction(self, grad, state):
        return grad / self.t


class HiddenMomentum(Static):
    def __init__(self, params):
        super().__init__(params)
        self.momenta = {param: torch.zeros(param.shape).to(param.device) for param in params}

    def update(self, param, state, lr):
        self.momenta[param].mul_(0.9).add_(param.grad)  # hidden-state
        param.sub_(lr * self.momenta[param])


class LogsANorm(Static):
    """Sound: it only overwrites one attribute, and only reads the other."""

    def __init__(self, params):
        super().__init__(params)
        device = params[0].device
        self.norm, self.gain = torch.zeros(()).to(device), torch.ones(1).to(device)

    def direction(self, grad, state):
        self.norm.copy_(grad.norm())
        return grad * self.gain


class StateLeftOut(Static):
    def update(self, param, state, lr):
        state["velocity"].add_(param.grad)  # resume
        param.sub_(lr * state["velocity"])

    def state_dict(self):
        return super().state_dict() | {"state": {}}

    def load_state_dict(self, saved):
        pass


class NeedsTrain(Static):
    """Sound, but like a schedule-free optimizer it must be told to train."""

    is_training = False

    def train(self):
        self.is_training = True

    def step(self):
        assert self.is_training
        super().step()


def with_rate_on_device(params, shape=(1,)):
    optimizer = Static(params)
    optimizer.param_groups[0]["lr"] = torch.full(shape, 0.1).to(params[0].device)
    return optimizer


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


class FaultyModel(torch.nn.Linear):
    def forward(self, inputs):
        outputs = super().forward(inputs)
        scale = inputs.abs().max().item()  # host-read
        if outputs.sum() > -100:  # branch
            outputs = outputs / scale
        return outputs[inputs > 0]  # dynamic-shape


def workload_of(model_class):
    inputs = torch.linspace(-1, 1, 12).reshape(4, 3)
    return Workload(model_class(3, 3), inputs, lambda model, x: model(x).float().square().mean())


def accumulating(model, optimizer):
    """A sound step of the user's own, for the default network."""

    def step(batch):
        for inputs, targets in zip(batch[0].chunk(2), batch[1].chunk(2), strict=True):
            loss = (model(inputs) - targets).square().mean() / 2
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def scheduled(model, optimizer):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    accumulate = accumulating(model, optimizer)

    def step(batch):
        loss = accumulate(batch)
        scheduler.step()
        return loss

    return step


def logging_the_loss(model, optimizer):
    accumulate = accumulating(model, optimizer)
    return lambda batch: accumulate(batch).item()  # host-read


def planted_lines(planted):
    """The kind, file and line of each fault that a class or function marks."""
    lines, first = inspect.getsourcelines(planted)
    marks = [(re.search(r"# ([a-z-]+)$", line), n) for n, line in enumerate(lines, first)]
    assert any(mark for mark, _ in marks), f"{planted.__name__} marks no line"
    return [(mark[1], inspect.getfile(planted), number) for mark, number in marks if mark]


def found_lines(report):
    return [(f.kind.value, f.location.file, f.location.line) for f in report.findings]
