"""What a step needs on torch_xla. Optimizers use it by themselves for parameters on an XLA device.

It is the only package of the backends that touches private names of torch_xla.
"""

from static_optim_backends.xla.calls import Called
from static_optim_backends.xla.platform import Xla
from static_optim_backends.xla.sharding import is_spmd, replica_count, sum_over_replicas

__all__ = ["Called", "Xla", "is_spmd", "replica_count", "sum_over_replicas"]
