"""Optimizers for compilers that need a static graph."""
