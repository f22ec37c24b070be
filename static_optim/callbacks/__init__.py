"""Callbacks that log an optimizer's statistics. Each module imports its own trainer."""
