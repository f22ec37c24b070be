"""Optimizers and schedules from Cerebras ModelZoo configs, on any device."""

from static_optim.config.node import ConfigError, ConfigWarning
from static_optim.config.recipe import from_config

__all__ = ["ConfigError", "ConfigWarning", "from_config"]
