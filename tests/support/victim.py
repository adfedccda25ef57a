"""Real processes to kill and starve. They are forked from a server that has done the imports."""

import multiprocessing
import os
import resource
import signal
import sys
from contextlib import contextmanager

import torch

_FORKS = multiprocessing.get_context("forkserver")
PRELOADED = [
    "maml.app.commands.train",
    "maml.app.runs.resume",
    "maml.training.jobs.pictures",
    "torch._dynamo",
]
_CHANGES = {"os.rename", "os.link", "os.remove", "os.truncate", "os.mkdir"}


@contextmanager
def started(function, *arguments, log, killed_at=None, largest_file=None):
    """``killed_at`` is (folder, n): the process gets SIGKILL just before its nth change to that folder."""
    _FORKS.set_forkserver_preload(PRELOADED)
    setting = (dict(os.environ), torch.get_num_threads(), str(log), killed_at, largest_file)
    process = _FORKS.Process(target=_main, args=(function, arguments, *setting))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_status(function, *arguments, **options):
    with started(function, *arguments, **options) as process:
        process.join(120)
        return process.exitcode


def _main(function, arguments, environment, threads, log, killed_at, largest_file):
    os.environ.update(environment)
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    if killed_at:
        _die_at(*killed_at)
    status = function(*arguments)
    sys.exit(status if isinstance(status, int) else 0)


def _die_at(folder, left):
    def hook(event, details):
        nonlocal left
        writes = event in _CHANGES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        if writes and str(details[0]).startswith(str(folder)):
            left -= 1
            if not left:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
