"""What the author of an algorithm uses. `static_optim.authoring` exports it."""
