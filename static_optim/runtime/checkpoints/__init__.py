"""State dicts: writing them, and checking them before a load."""
