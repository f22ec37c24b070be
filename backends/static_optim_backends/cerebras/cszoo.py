"""`static-optim-cszoo`: ModelZoo's `cszoo`, with the Static* optimizers and their callbacks.

They are registered on import, because `autorestart` trains in processes that import the console
script again and never call `main`.
"""

try:
    from cerebras.modelzoo.cli.main import main
except ModuleNotFoundError as error:
    if error.name != "cerebras.modelzoo":
        raise
    raise ModuleNotFoundError(
        "static-optim-cszoo needs Cerebras ModelZoo 2.10. Install it from a checkout of "
        "https://github.com/Cerebras/modelzoo",
        name=error.name,
    ) from None

from cerebras.modelzoo.trainer.callbacks import register_global_callback

from static_optim_backends.cerebras.modelzoo import AttachModel, LogStatistics

register_global_callback(AttachModel())
register_global_callback(LogStatistics())

__all__ = ["main"]
