"""One short file per algorithm."""

import static_optim
from static_optim.runtime.optimizer import Optimizer


def exported() -> dict[str, type[Optimizer]]:
    """The optimizers that the package exports, by name. Call it once that has been imported."""
    exports = {name: getattr(static_optim, name) for name in static_optim.__all__}
    return {
        name: export
        for name, export in exports.items()
        if isinstance(export, type) and issubclass(export, Optimizer) and export is not Optimizer
    }
