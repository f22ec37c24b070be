"""Our step through torchax beside optax's: python -m benchmarks.xla_device.through_torchax

Only a GPU gives times on the device. Compiling includes tracing.
"""

import argparse
import time
from typing import Any

import jax
import optax

import static_optim
from benchmarks.workloads import parameters_with_gradients
from benchmarks.xla_device import SHAPES
from benchmarks.xla_device.run import PEERS, compiled, on_the_device
from static_optim_backends.torchax import as_optax


def measure(rule: Any, params: dict, grads: dict) -> str:
    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = rule.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    arguments, start = (params, rule.init(params), grads), time.perf_counter()
    text = jax.jit(step, donate_argnums=(0, 1), keep_unused=True).lower(*arguments).as_text()
    tracing = time.perf_counter() - start
    program, cold = compiled(text)
    ms, kernels = on_the_device(program, jax.tree.leaves(arguments))
    return (
        f"compile {tracing + cold:.1f} s ({tracing:.1f} tracing), {ms:.2f} ms in {kernels} kernels"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=SHAPES, default=list(SHAPES))
    jax.jit(lambda x: x @ x + 1)(jax.numpy.ones((256, 256)))  # the first compile loads libraries
    for name in parser.parse_args().algorithms:
        tensors = parameters_with_gradients(SHAPES[name], device="cpu")
        params = {
            f"{index:03}": jax.numpy.array(x.detach().numpy()) for index, x in enumerate(tensors)
        }
        grads = {f"{index:03}": jax.numpy.array(x.grad.numpy()) for index, x in enumerate(tensors)}
        rules = {"ours": as_optax(getattr(static_optim, name)), "optax": PEERS[name](1e-3)}
        for who, rule in rules.items():
            print(f"{name}, {who}: {measure(rule, params, grads)}", flush=True)


if __name__ == "__main__":
    main()
