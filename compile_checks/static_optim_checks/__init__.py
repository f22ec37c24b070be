"""Check that an optimizer is static on torch.compile, XLA and Cerebras."""
