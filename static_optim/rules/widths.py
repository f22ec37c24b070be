"""muP: how a group's rate follows the width of its matrices."""

import warnings

from static_optim.rules.algorithm import Algorithm, Group, width_exponent_of

WIDTH_RATIO = "width_ratio"  # in a group: the width of its matrices' inputs over the base model's
RATE_FACTOR = "<rate factor>"  # where `hp` has what comes of that
ADAMS_SCALE = "adjust_learning_rate"  # in ModelZoo's groups: what its schedulers multiply by


def rate_factor(algorithm: type[Algorithm], group: Group) -> float:
    """What the group's `width_ratio` makes of its rate."""
    ratio = float(group[WIDTH_RATIO])
    return 1.0 if ratio == 1 else ratio ** -_exponent(algorithm, group, 0.0, WIDTH_RATIO)


def own_scale(algorithm: type[Algorithm], group: Group) -> float:
    """The algorithm's counterpart of the group's `adjust_learning_rate`, which is Adam's."""
    scale = float(group[ADAMS_SCALE])
    return scale if scale in (0, 1) else scale ** _exponent(algorithm, group, 1.0, ADAMS_SCALE)


def _exponent(algorithm: type[Algorithm], group: Group, otherwise: float, key: str) -> float:
    if (exponent := width_exponent_of(algorithm, group)) is not None:
        return exponent
    outcome = "is applied as it is" if otherwise else "has no effect"
    warnings.warn(
        f"{algorithm.__name__} has no known muP rule, so {key} {outcome}, and a tuned rate may "
        "not carry to another width. `static-optim coordinates` shows how its steps grow.",
        stacklevel=1,
    )
    return otherwise
