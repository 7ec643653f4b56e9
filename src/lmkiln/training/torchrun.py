"""torchrun, with a meeting point that listens only at its own address. Left alone, it listens at all of them."""

import os
import socket
import sys
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import psutil
from torch.distributed import TCPStore
from torch.distributed.run import main as torchrun

from lmkiln.runtime.processes import OWNER, SECONDS_TO_SAVE, as_owner, exit_with_owner
from lmkiln.training.hosts import SECONDS_TO_MEET, meeting_point
from lmkiln.training.job import Events, Job


def main(*arguments: str) -> None:
    """Takes torchrun's own arguments, which end with the job file."""
    exit_with_owner()
    job = Job.model_validate_json(Path(arguments[-1]).read_bytes())
    hosts, (address, port) = job.execution.hosts, meeting_point(job.execution)
    if job.assists:
        store = TCPStore(address, port, timeout=timedelta(minutes=1))
        index = store.add("lmkiln/assisting", 1)
    else:
        store, index = _open_meeting(address, port), 0
    if index >= hosts:
        _refuse(f"{hosts} hosts have met at {address}:{port} already. Raise train.hosts on all of them.")
    if hosts > 1:
        Events(sys.stdout).note(f"Host {index + 1} of {hosts} is waiting for the others at {address}:{port}.")
    _choose_interface(address)
    place = [f"--nnodes={hosts}", f"--node-rank={index}", f"--master-addr={address}", f"--master-port={store.port}"]
    # torch 2.11 refuses this as an argument. It ignores the variable, and its own 30 seconds are enough.
    os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(SECONDS_TO_SAVE)
    with as_owner() as os.environ[OWNER]:
        torchrun([*place, f"--rdzv-conf=timeout={SECONDS_TO_MEET}", *arguments])


def _open_meeting(address: str, port: int) -> TCPStore:
    try:
        listener = socket.create_server((address, port))
    except OSError as error:
        _refuse(f"Cannot meet at {address}:{port}: {os.strerror(error.errno or 0)}. Correct train.first_host.")
    # torchrun asks for a shared store on this port, and is given this one.
    port = listener.getsockname()[1]
    return TCPStore(address, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


def _choose_interface(address: str) -> None:
    """The one that leads to the meeting point. gloo would go by the host's name, which often stands for loopback."""
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        # This sends nothing.
        route.connect((address, 1))
        own = route.getsockname()[0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def _refuse(text: str) -> NoReturn:
    Events(sys.stdout).emit("error", text=text)
    sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
