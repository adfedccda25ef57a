"""Two real processes on loopback: the test's own is rank 0, and a `Peer` is rank 1."""

import multiprocessing
import os
import pickle
import socket
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from maml.training.distributed.processes import joined

PATIENCE = 120
LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


@contextmanager
def agent_store():
    """A store such as torchrun keeps, and the environment that it gives to both of two processes."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    yield {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": "2",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": LOOPBACK,
    }


def as_rank(rank, environment, function, *args):
    with mock.patch.dict(os.environ, environment, RANK=str(rank), LOCAL_RANK=str(rank)):
        return function(*args)


def with_processes(function, *args):
    with joined(torch.device("cpu"), PATIENCE) as processes:
        return function(processes, *args)


def _as_peer(*args):
    torch.set_num_threads(1)
    return pickle.dumps(as_rank(1, *args))  # As bytes, or tensors would travel by shared memory.


class Peer:
    def __init__(self, environment):
        # Forked from a server that has done the imports, so that a peer to kill costs little.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["maml.app.runs.start", "torch._dynamo", "pytest"])
        self.environment, self._pool = environment, context.Pool(1)
        self.pid = self._pool.apply(os.getpid)

    def start(self, function, *args):
        return self._pool.apply_async(_as_peer, (self.environment, function, *args))

    def both(self, function, *args):
        """What `function(*args)` returns on each rank."""
        theirs = self.start(function, *args)
        return as_rank(0, self.environment, function, *args), pickle.loads(theirs.get(PATIENCE))

    def joined(self, function, *args):
        """What `function(processes, *args)` returns on each rank."""
        return self.both(with_processes, function, *args)

    def close(self):
        self._pool.terminate()
        self._pool.join()
