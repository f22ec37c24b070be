"""Real processes in one gloo group, on the loopback interface."""

import contextlib
import functools
import gc
import os
import sys
import tempfile
import traceback
from multiprocessing.connection import wait
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests import speed

PATIENCE = 240  # seconds
started = {}


class Ranks:
    def __init__(self, world):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        context = speed.forks()
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(world):
            ours, theirs = context.Pipe()
            arguments = (rank, world, f"{self.folder.name}/store", theirs)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)

    def run(self, function, /, **arguments):
        try:
            self._run(function, arguments)
        except BaseException:
            self.stop()  # some may be stuck in a collective
            raise

    def _run(self, function, arguments):
        for pipe in self.pipes:
            pipe.send((function, arguments))
        busy = list(self.pipes)
        while busy:
            for pipe in wait(busy, PATIENCE) or pytest.fail("the ranks hang"):
                busy.remove(pipe)
                if failure := pipe.recv():
                    pytest.fail(f"on rank {self.pipes.index(pipe)}:\n{failure}", pytrace=False)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()
        del started[len(self.processes)]


def ranks_of(world):
    """The group of that size, which tests share."""
    if world not in started:
        started[world] = Ranks(world)
    return started[world]


@contextlib.contextmanager
def alone_on_the_gpu():
    """This process, as the only rank of an NCCL group."""
    torch.cuda.set_device(0)
    settings = dict(NCCL_SOCKET_IFNAME="lo", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    with mock.patch.dict(os.environ, settings):
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()


def _serve(rank, world, store, pipe):
    torch.set_num_threads(1)
    speed.configure()
    gc.freeze()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world)
    while True:
        function, arguments = pipe.recv()
        try:
            speed.in_a_large_frame(functools.partial(function, **arguments))
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)
