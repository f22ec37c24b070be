import os

os.environ["PJRT_DEVICE"] = "CPU"  # Before torch_xla is imported, so that it looks for no TPU.
