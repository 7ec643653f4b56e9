"""torchrun, with a meeting point that listens only at its own address. Left alone, it listens at all of them."""

import socket
import sys
from urllib.parse import urlsplit

from torch.distributed import TCPStore
from torch.distributed.run import main as torchrun

from lmkiln.lifeline import exit_with_owner


def main(address: str, host_index: str, *arguments: str) -> None:
    exit_with_owner()
    meeting = urlsplit(f"//{address}")
    host, port, store = str(meeting.hostname), meeting.port or 0, None
    if host_index == "0":
        listener = socket.create_server((host, port))
        port = listener.getsockname()[1]
        # torchrun asks for a shared store on this port, and is given this one.
        store = TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    torchrun([f"--master-addr={host}", f"--master-port={port}", f"--node-rank={host_index}", *arguments])
    del store


if __name__ == "__main__":
    main(*sys.argv[1:])
