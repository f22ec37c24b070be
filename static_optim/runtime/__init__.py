"""The optimizer's base class, and all that it keeps: groups, state, plans and checkpoints."""
