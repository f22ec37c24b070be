"""Groups and state, and all that keeps them matched to the parameters."""
