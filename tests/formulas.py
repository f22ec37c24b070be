"""The algorithms in NumPy's float64, as their papers state them. Each gives the final weights."""

import numpy as np
from numpy.linalg import norm


def sgd(p, grads, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False):
    b = None
    for g in grads:
        g = g + weight_decay * p
        b = g if b is None or not momentum else momentum * b + (1 - dampening) * g
        p = p - lr * (g + momentum * b if nesterov else b)
    return p


def adamw(p, grads, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2, amsgrad=False):
    (b1, b2), m, v, peak = betas, 0, 0, 0
    for t, g in enumerate(grads, start=1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        peak = np.maximum(peak, v) if amsgrad else v
        p = p - lr * weight_decay * p - lr * m / (1 - b1**t) / (np.sqrt(peak / (1 - b2**t)) + eps)
    return p


def asgd_iterates(p, grads, lr, lambd=1e-4, alpha=0.75, weight_decay=0):
    for t, g in enumerate(grads):
        eta = lr / (1 + lambd * lr * t) ** alpha
        p = p * (1 - lambd * eta) - eta * (g + weight_decay * p)
        yield p


def asgd(p, grads, **settings):
    return list(asgd_iterates(p, grads, **settings))[-1]


def lamb(
    p,
    grads,
    lr,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0,
    bias_correction=True,
    eps_inside_sqrt=False,
    max_coeff=10,
    min_coeff=0.01,
):
    (b1, b2), m, v = betas, 0, 0
    for t, g in enumerate(grads, start=1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        u = m / (np.sqrt(v + eps) if eps_inside_sqrt else np.sqrt(v) + eps) + weight_decay * p
        r = np.clip(norm(p) / norm(u), min_coeff, max_coeff) if norm(p) and norm(u) else 1
        p = p - lr * (np.sqrt(1 - b2**t) / (1 - b1**t) if bias_correction else 1) * r * u
    return p


def sophiag(
    p, grads, lr, bs, hessian_interval, betas=(0.965, 0.99), rho=0.04, weight_decay=0.1, eps=1e-15
):
    (b1, b2), m, h = betas, 0, 0
    for index, g in enumerate(grads):
        if index % hessian_interval == 0:
            h = b2 * h + (1 - b2) * g**2
        m = b1 * m + (1 - b1) * g
        ratio = np.minimum(np.abs(m) / np.maximum(rho * bs * h, eps), 1)
        p = p * (1 - lr * weight_decay) - lr * np.sign(m) * ratio
    return p


def sinkhorn(
    p, grads, lr, momentum=0.95, nesterov=True, steps=11, eps=1e-20, tau=1e-3, correction=0.18
):
    m = 0
    for g in grads:
        m = momentum * m + (1 - momentum) * g
        u = momentum * m + (1 - momentum) * g if nesterov else m.copy()
        u[norm(u, axis=1) <= tau * norm(u, axis=1).mean()] = 0
        for axis in [1, 0] * (steps // 2) + [1]:
            u = u / (norm(u, axis=axis, keepdims=True) + eps)
        p = p - lr * correction * np.sqrt(p.shape[1]) * u
    return p


def newton_schulz(matrix, steps=5, rounds=None):
    """Through the SVD: the iteration applies its polynomial to each singular value."""
    u, s, vt = np.linalg.svd(matrix, full_matrices=False)
    s = s / max(norm(s), 1e-7)
    for a, b, c in rounds or [(3.4445, -4.775, 2.0315)] * steps:
        s = a * s + b * s**3 + c * s**5
    return (u * s) @ vt


def muon(
    p,
    grads,
    lr,
    weight_decay=0.1,
    momentum=0.95,
    nesterov=True,
    ns_steps=5,
    adjust_lr_fn=None,
    rounds=None,
):
    m, (rows, columns) = 0, p.shape
    gain = 0.2 * max(rows, columns) ** 0.5 if adjust_lr_fn else max(1, rows / columns) ** 0.5
    for g in grads:
        m = momentum * m + (1 - momentum) * g
        u = momentum * m + (1 - momentum) * g if nesterov else m
        p = p * (1 - lr * weight_decay) - lr * gain * newton_schulz(u, ns_steps, rounds)
    return p


def normuon(p, grads, lr, beta2=0.95, weight_decay=0.1, momentum=0.95):
    m, v, gain = 0, 0, max(1, p.shape[0] / p.shape[1]) ** 0.5
    for g in grads:
        m = momentum * m + (1 - momentum) * g
        o = newton_schulz(momentum * m + (1 - momentum) * g)
        v = beta2 * v + (1 - beta2) * (o**2).mean(axis=1, keepdims=True)
        u = o / (np.sqrt(v) + 1e-8)
        p = p * (1 - lr * weight_decay) - lr * gain * u * norm(o) / norm(u)
    return p


def soap(p, grads, bases, lr, betas=(0.95, 0.95), eps=1e-8, weight_decay=0.01):
    """`bases` holds each step's pair. Where eigenvalues are close, no one basis is right."""
    (b1, b2), m, v = betas, 0, 0
    for t, (g, (ql, qr)) in enumerate(zip(grads, bases, strict=True), start=1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * (ql.T @ g @ qr) ** 2
        u = ql @ (ql.T @ m @ qr / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps)) @ qr.T
        p = p * (1 - lr * weight_decay) - lr * u
    return p
