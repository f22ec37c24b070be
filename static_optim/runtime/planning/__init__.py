"""Plans: all that a step can work out once, and the choice of what runs it."""
