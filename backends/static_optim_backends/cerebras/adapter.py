"""The base that puts an optimizer on Cerebras's platform. No arithmetic lives here."""

from static_optim import Optimizer
from static_optim.runtime.plugins import Plugins
from static_optim_backends.cerebras import private
from static_optim_backends.cerebras.groups import CerebrasGroup
from static_optim_backends.cerebras.platform import Cerebras


class Adapter(Optimizer):
    """Stands between an algorithm and our base class, with `cstorch.optim.Optimizer` last.

    It is not one of Cerebras's optimizers itself, or ModelZoo would offer it as one.
    """

    place_products = True

    def _plug_in(self, plugins: Plugins) -> None:
        super()._plug_in(plugins)
        platform = Cerebras(self)
        plugins.platform_of = lambda device: platform
        plugins.group_bases += (CerebrasGroup,)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Cerebras's own, which runs its hooks."""
        self._engine.store.prepare_to_zero_gradients(writes=not set_to_none)
        private.zero_grad_with_hooks(self, set_to_none)
        for extension in self._engine.extensions:
            extension.zero_grad()
