"""Stepping on DTensors: FSDP2, tensor parallelism and both at once."""
