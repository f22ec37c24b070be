import os

os.environ["JAX_PLATFORMS"] = "cpu"  # Before JAX is imported, so that it looks for no TPU.
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
