"""K-FAC and Hadron written out in float64, with none of the library's code."""

import math

import torch
from torch import nn
from torch.nn import functional as F


def rows_of(layer, inputs, grad):
    """Inputs and output gradients as (groups, rows, features), the batch size and the positions."""
    if isinstance(layer, nn.Linear):
        a, d = inputs.flatten(0, -2)[None], grad.flatten(0, -2)[None]
        batch, positions = a.shape[1], 1
    else:
        # A convolution with one-hot kernels returns its own patches, whatever its padding.
        channels, taps = layer.in_channels, math.prod(layer.kernel_size)
        geometry = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
        probe = nn.Conv2d(channels, channels * taps, *geometry, 1, False, layer.padding_mode)
        probe.weight.data = torch.eye(channels * taps).double().view_as(probe.weight)
        a, d = (
            images.permute(0, 2, 3, 1)
            .flatten(0, 2)
            .unflatten(1, (layer.groups, -1))
            .transpose(0, 1)
            for images in (probe(inputs).detach(), grad)
        )
        batch, positions = len(inputs), grad[0, 0].numel()
    return (a if layer.bias is None else F.pad(a, (0, 1), value=1.0)), d, batch, positions


def newton_schulz(matrix):
    if matrix.shape[0] > matrix.shape[1]:
        return newton_schulz(matrix.T).T
    x = matrix / matrix.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


class Reference:
    """Takes the library's arguments. `muon_momentum` makes it Hadron, and `momentum` K-FAC."""

    def __init__(self, model, diagonal_past=math.inf, **settings):
        defaults = {"stat_decay": 0.95, "damping": 1e-3, "kl_clip": 1e-3, "weight_decay": 0}
        defaults |= {"TCov": 10, "TInv": 100, "batch_averaged": True, "srm_gamma": 0}
        vars(self).update(defaults | settings)
        self.model, self.diagonal_past, self.steps = model, diagonal_past, 0
        self.seen, self.factors, self.inverted, self.buffers, self.rho = {}, {}, {}, {}, {}
        self.layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
        for layer in self.layers:
            layer.register_forward_hook(self.watch)

    def watch(self, layer, inputs, output):
        output.retain_grad()
        self.seen[layer] = inputs[0].detach(), output

    def zero_grad(self):
        self.model.zero_grad()

    def update_factors(self, layer):
        inputs, output = self.seen[layer]
        a, d, batch, positions = rows_of(layer, inputs, output.grad)
        k = batch**2 if self.batch_averaged else 1
        fresh = [a.mT @ a / (batch * positions**2), k * positions * d.mT @ d / batch]
        eyes = [torch.eye(matrix.shape[-1]).double() for matrix in fresh]
        fresh = [
            m * e if len(e) > self.diagonal_past else m for m, e in zip(fresh, eyes, strict=True)
        ]
        self.factors[layer] = [
            self.stat_decay * old + (1 - self.stat_decay) * new
            for old, new in zip(self.factors.get(layer, eyes), fresh, strict=True)
        ]

    def natural_gradient(self, layer):
        """Solves the damped Kronecker system directly, with no eigenvectors."""
        whole = torch.cat([p.grad.reshape(len(p), -1) for p in layer.parameters()], dim=1)
        inputs, outputs = self.inverted[layer]
        parts = []
        for a, g, w in zip(inputs, outputs, whole.chunk(len(inputs)), strict=True):
            curvature = torch.kron(g, a) + self.damping * torch.eye(w.numel()).double()
            parts.append(torch.linalg.solve(curvature, w.flatten()).view_as(w))
        columns = [p[0].numel() for p in layer.parameters()]
        return dict(zip(layer.parameters(), torch.cat(parts).split(columns, dim=1), strict=True))

    def orthogonalised(self, layer, param, natural):
        beta = self.muon_momentum
        self.buffers[param] = beta * self.buffers.get(param, 0) + (1 - beta) * natural
        u = beta * self.buffers[param] + (1 - beta) * natural
        if param is layer.bias:
            return u
        o = newton_schulz(u)
        rho = (u * (o.norm() + 1e-6) / (u.norm() + 1e-6) - o).norm() / (o.norm() + 1e-6)
        self.rho[layer] = rho
        self.buffers[param] *= 1 - torch.tanh(self.srm_gamma * rho)
        return o * math.sqrt(max(1, o.shape[0] / o.shape[1]))

    @torch.no_grad()
    def step(self):
        is_hadron = hasattr(self, "muon_momentum")
        directions = {}
        for layer in self.layers:
            if self.steps % self.TCov == 0:
                self.update_factors(layer)
            if self.steps % self.TInv == 0:
                self.inverted[layer] = self.factors[layer]
            for param, natural in self.natural_gradient(layer).items():
                direction = self.orthogonalised(layer, param, natural) if is_hadron else natural
                directions[param] = direction.reshape(param.shape)
        self.steps += 1

        divergence = sum(self.lr**2 * (v * param.grad).sum() for param, v in directions.items())
        self.nu = min(1, math.sqrt(self.kl_clip / max(divergence, 1e-8)))
        for param in self.model.parameters():
            update = self.nu * directions[param] if param in directions else param.grad
            update = update + self.weight_decay * param
            if not is_hadron:
                update = self.buffers[param] = self.momentum * self.buffers.get(param, 0) + update
            param -= self.lr * update
