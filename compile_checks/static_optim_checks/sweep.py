"""`static-optim sweep`: each optimizer with each option, compiled, in processes side by side."""

import argparse
import functools
import gc
import inspect
import itertools
import json
import multiprocessing
import os
import queue
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch.optim import Optimizer

from . import blame, lockstep
from .catalogue import exported_optimizers
from .command import imported
from .models import MODELS, built_in
from .subject import Subject, available
from .validator import DEFAULT_STEPS, quietly
from .workload import Workload

OPTIONS: dict[str, dict[str, Any]] = {
    "none": {},
    **{
        name: {name: True}
        for name in (
            "maximize",
            "cautious",
            "cautious_decay",
            "skip_nonfinite",
            "packed",
            "specialize",
            "statistics",
        )
    },
    "max_grad_norm": {"max_grad_norm": 0.01},  # so low that it always clips
    "skip_spikes": {"skip_spikes": 6.0},
    "ema": {"ema": 0.9},
    "bfloat16_state": {"state_dtype": torch.bfloat16},
    "int8_state": {"state_dtype": torch.int8},
    "bfloat16_weights": {},  # which brings `compensate` into play
}
_BYTES_OF_A_CASE = 6 * 2**30
_DYNAMO_BACKENDS = {"inductor": "inductor", "compile": "aot_eager"}


@dataclass(frozen=True)
class Case:
    optimizer: str
    options: str  # joined by "+"
    model: str


@dataclass(frozen=True)
class Outcome:
    case: Case
    verdict: str  # "agrees", "refused" or "FAILS"
    detail: str
    seconds: float = 0.0
    errors: dict[str, tuple[float, int]] = field(default_factory=dict)

    def __str__(self) -> str:
        optimizer, options, model = asdict(self.case).values()
        case = f"{optimizer:18} {model:8} {options:17}"
        return f"{self.verdict:8}{case} {self.seconds:3.0f} s  {self.detail}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "optimizers", nargs="*", metavar="NAME", help="ours, or MODULE:NAME; by default all of ours"
    )
    add(
        "--option",
        action="append",
        type=_options,
        help=f"repeatable, and a+b sets both; by default each of {', '.join(OPTIONS)}",
    )
    add("--model", action="append", choices=MODELS, help="repeatable; by default gpt2")
    add("--shrink", type=int, choices=(1, 2, 4, 8, 16), default=1, help="divides the widths")
    add("--device", default="cpu", help="cpu, or a GPU such as cuda")
    add("--backend", choices=_DYNAMO_BACKENDS, default="inductor")
    add("--steps", type=int, default=DEFAULT_STEPS, help="how many steps to compare (%(default)s)")
    add("--jobs", type=int, help="how many processes; by default as many as cores and memory allow")
    add("--json", action="store_true", help="print each case as a line of JSON")
    parser.set_defaults(refuse=parser.error)


def _options(text: str) -> str:
    if unknown := set(text.split("+")) - OPTIONS.keys():
        raise argparse.ArgumentTypeError(f"{unknown.pop()!r} is none of {', '.join(OPTIONS)}")
    return text


def run(args: argparse.Namespace) -> int:
    """Return 0 if every case agrees or is refused, and 1 if any fails."""
    names = args.optimizers or list(exported_optimizers())
    try:
        jobs = _most_jobs(available(args.device)) if args.jobs is None else args.jobs
        for name in names:
            factory_named(name)
        if min(args.steps, jobs) < 1:
            raise ValueError("--steps and --jobs must be at least 1.")
    except (ImportError, OSError, ValueError) as error:
        args.refuse(str(error))
    product = itertools.product(args.option or OPTIONS, args.model or ["gpt2"], names)
    cases = [Case(name, options, model) for options, model, name in product]
    examine_case = functools.partial(examine, args.device, args.backend, args.steps, args.shrink)
    verdicts = []
    for outcome in _outcomes(examine_case, cases, jobs):
        print(json.dumps(asdict(outcome)) if args.json else outcome, flush=True)
        verdicts.append(outcome.verdict)
    if not args.json:
        print(
            "{} agree, {} are refused, {} fail".format(
                *map(verdicts.count, ("agrees", "refused", "FAILS"))
            )
        )
    return int("FAILS" in verdicts)


def _most_jobs(device: torch.device) -> int:
    cores = os.cpu_count() or 1
    if device.type == "cpu":
        return cores
    return max(1, min(cores, torch.cuda.mem_get_info(device)[0] // _BYTES_OF_A_CASE))


def _outcomes(work: Any, cases: Sequence[Case], jobs: int) -> Iterator[Outcome]:
    """One for each case. A case that runs out of memory beside others is repeated alone."""
    crowded_out = []
    for outcome in _side_by_side(work, cases, jobs):
        # By the text, since torch's allocator, CUDA and Triton raise errors of different types.
        if jobs > 1 and outcome.verdict == "FAILS" and "out of memory" in outcome.detail:
            crowded_out.append(outcome.case)
        else:
            yield outcome
    yield from _side_by_side(work, crowded_out, jobs=1)


def _side_by_side(work: Any, cases: Sequence[Case], jobs: int) -> Iterator[Outcome]:
    """A process serves case after case until one fails, which may have left its GPU unusable."""
    context = multiprocessing.get_context("spawn")
    new_worker = functools.partial(ProcessPoolExecutor, 1, context, _start_worker)
    idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()
    for _ in range(jobs):
        idle.put(new_worker())

    def outcome_of(case: Case) -> Outcome:
        worker = idle.get()
        try:
            outcome = worker.submit(work, case).result()
        except BrokenProcessPool:
            outcome = Outcome(case, "FAILS", "Its process died.")
        if outcome.verdict == "FAILS" and not outcome.errors:
            worker.shutdown()
            worker = new_worker()
        idle.put(worker)
        return outcome

    with ThreadPoolExecutor(jobs) as threads:
        yield from threads.map(outcome_of, cases)
    while not idle.empty():
        idle.get().shutdown()


def _start_worker() -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the other cores have other cases
    torch.set_num_threads(1)


def examine(device: str, backend: str, steps: int, shrink: int, case: Case) -> Outcome:
    start = time.perf_counter()
    try:
        with quietly():
            subject = _subject(case, device, steps, shrink)
            if isinstance(subject, ValueError):
                return Outcome(case, "refused", str(subject))
            agreement = lockstep.compare(subject, _DYNAMO_BACKENDS[backend])
    except Exception as error:
        return Outcome(case, "FAILS", blame.summary(error), time.perf_counter() - start)
    finally:
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    name, (worst, step) = max(agreement.errors.items(), key=lambda entry: entry[1])
    tolerance = agreement.tolerance
    detail = (
        f"{name} off by {worst:.1e} at step {step}, of {tolerance} allowed"
        if worst
        else "to rounding"
    )
    is_static = agreement.graphs == 1 or "specialize" in subject.arguments
    detail += "" if agreement.graphs == 1 else f", in {agreement.graphs} graphs"
    verdict = "agrees" if worst <= tolerance and is_static else "FAILS"
    return Outcome(case, verdict, detail, time.perf_counter() - start, agreement.errors)


def factory_named(name: str) -> functools.partial[Optimizer]:
    if ":" not in name and name not in exported_optimizers():
        raise ValueError(f"{name!r} is neither an optimizer of ours nor MODULE:NAME.")
    return functools.partial(imported(name) if ":" in name else exported_optimizers()[name])


_workload = functools.lru_cache(maxsize=1)(built_in)


def _negated(workload: Workload) -> Workload:
    """The loss has no upper bound, so an optimizer that ascended it would diverge."""
    return workload._replace(loss=lambda model, batch: -workload.loss(model, batch))


def _subject(case: Case, device: str, steps: int, shrink: int) -> Subject | ValueError:
    """On as many of the parameters as the optimizer takes, or else its reason for taking none."""
    factory, options = factory_named(case.optimizer), case.options.split("+")
    arguments = dict(factory.keywords)
    if "weight_decay" in inspect.signature(factory).parameters:
        arguments["weight_decay"] = 0.1  # so that state reads the old weight wherever it can
    for option in options:
        arguments |= OPTIONS[option]
    workload = _workload(case.model, shrink)
    whole = Subject(
        factory.func,
        arguments,
        _negated(workload) if "maximize" in options else workload,
        steps,
        lr_factor=lambda step: 0.9**step,  # a first step of 0 would hide a read of the new weight
        device=device,
        dtype=torch.bfloat16 if "bfloat16_weights" in options else None,
    )
    for ranks in (None, range(2, 6), range(2, 3)):
        subject = replace(whole, ranks=ranks)
        try:
            subject.new_optimizer(subject.new_model())
            return subject
        except ValueError as error:
            refusal = error
    return refusal
