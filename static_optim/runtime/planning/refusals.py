"""The refusals that take a look at a rule's program."""

from static_optim.backends.dtensor.stages import totals_of
from static_optim.program.graph import Unsupported
from static_optim.program.slots import Slot
from static_optim.program.tracing import trace
from static_optim.rules.algorithm import follows_direction
from static_optim.rules.direction import MASKS
from static_optim.runtime.planning import dispatch
from static_optim.runtime.store.members import Member, cannot_see


def are_possible(member: Member) -> bool:
    """Whether `check` could refuse the member."""
    return bool(member.sharder or _masks(member) or member.terms.options.backend == "triton")


def check(member: Member, slot: Slot) -> None:
    """Raise `ValueError` if the rule cannot run as it has been asked to."""
    if member.terms.options.backend == "triton":
        dispatch.choose(slot, "triton", dispatch.Mode.EAGER)
    if not (member.sharder or _masks(member)):
        return
    try:
        program = trace(slot)
    except Unsupported:
        program = None
    if member.sharder and not (program and program.is_elementwise):
        raise member.refusal(cannot_see("rules that are not elementwise", member.sharder))
    for name in _masks(member):
        is_used = (
            MASKS[name] in program.primitives if program else follows_direction(slot.algorithm)
        )
        if not is_used:
            lack = "direction" if name == "cautious" else "direction with a decoupled weight decay"
            problem = f"{name}=True would have no effect, since the rule has no {lack}"
            raise member.refusal(ValueError(problem))


def check_part_of_model(slots: list[Slot], measures_norm: bool) -> None:
    """Under torch's ZeRO: raise `RuntimeError` if a step needs the other ranks' parameters."""
    if measures_norm or any(map(totals_of, slots)):
        raise RuntimeError(
            "This step takes sums over all parameters, and ZeroRedundancyOptimizer has given this "
            "rank only some. Call zero.optim.span_ranks(zero.process_group) first."
        )


def _masks(member: Member) -> tuple[str, ...]:
    return member.terms.group.masks(member.terms.names)
