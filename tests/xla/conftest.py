import os

os.environ["PJRT_DEVICE"] = "CPU"  # Before torch_xla is imported, so that it looks for no TPU.
# Most of these tests' time would go to LLVM. XLA's own graph passes still run in full.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
