"""The training runs on which the curvature benchmarks measure."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.iteration import resnet18
from examples.gpt import GPT, load_text, sample_batch
from examples.train_digits import Examples, build_cnn, draw_batch, load_images


class Task(NamedTuple):
    build_model: Callable[[], nn.Module]
    draw: Callable[[], Examples]
    validation: Examples
    steps: int


@cache
def cnn() -> Task:
    training, validation = load_images()
    return Task(build_cnn, lambda: draw_batch(training), validation, steps=400)


@cache
def gpt() -> Task:
    training, held_out = load_text()
    validation = sample_batch(held_out, 256, 64, torch.Generator().manual_seed(0))
    return Task(GPT, lambda: sample_batch(training, 16, 64), validation, steps=300)


@cache
def resnet() -> Task:
    """The digits, enlarged for ResNet-18. It needs a GPU."""
    training, validation = (
        (F.interpolate(images.cuda(), 32, mode="bilinear").repeat(1, 3, 1, 1), labels.cuda())
        for images, labels in load_images()
    )
    return Task(lambda: resnet18().cuda(), lambda: draw_batch(training), validation, steps=300)


TASKS = {"cnn": cnn, "gpt": gpt, "resnet": resnet}
