"""How a rule gets run: the machinery between the base class and the backends."""
