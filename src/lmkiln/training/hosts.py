"""Several hosts run one command. The first is the one that has the address at which they meet."""

import errno
import logging
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from lmkiln.recipe.training import Execution
from lmkiln.runtime.errors import KilnError

log = logging.getLogger(__name__)
T = TypeVar("T")
SECONDS_TO_MEET = 3600
# As gloo and NCCL say it.
PEER_IS_GONE = "Connection (closed|reset) by peer|Broken pipe|remote process exited"


@contextmanager
def first_host(execution: Execution) -> Iterator[bool]:
    """Whether this is it. Among launchers on one machine, it is the one that asks first."""
    if execution.hosts == 1:
        yield True
        return
    # The claim is on the UDP port, which leaves the TCP port of that number to torchrun. Nothing is read from it.
    with socket.socket(type=socket.SOCK_DGRAM) as claim:
        yield _binds(claim, meeting_point(execution))


def meeting_point(execution: Execution) -> tuple[str, int]:
    """The ranks of a lone host meet on loopback, at any free port."""
    if execution.hosts == 1:
        return "127.0.0.1", 0
    host, _, port = str(execution.first_host).partition(":")
    try:
        return socket.gethostbyname(host), int(port)
    except (OSError, UnicodeError):
        raise KilnError(f"train.first_host names {host}, which has no address. Give that host's IP address.") from None


def wait_for_first_host(execution: Execution, find_result: Callable[[], T | None]) -> T | None:
    """Gives the result if there is one already, and None when the first host is ready to train."""
    log.info("This host assists %s, which keeps the model and the records.", execution.first_host)
    deadline = time.monotonic() + SECONDS_TO_MEET
    while not (result := find_result()):
        with suppress(OSError), socket.create_connection(meeting_point(execution), timeout=5):
            return None
        if time.monotonic() > deadline:
            raise KilnError(
                f"No host has begun to train at {execution.first_host} in an hour.\n"
                "Run the same command on the machine that has this address, and open its ports to the others."
            )
        time.sleep(1)
    return result


def lost_a_peer(output: str) -> bool:
    """Whether this host's ranks failed of nothing but that."""
    errors = re.findall(r"^\[rank\d+\]: [\w.]+(?:Error|Exception)\b.*", output, re.MULTILINE)
    return bool(errors) and all(re.search(PEER_IS_GONE, error) for error in errors)


def _binds(claim: socket.socket, address: tuple[str, int]) -> bool:
    try:
        claim.bind(address)
    except OSError as error:
        if error.errno in (errno.EADDRNOTAVAIL, errno.EADDRINUSE):
            return False
        raise KilnError(f"Cannot meet at port {address[1]}: {error.strerror}. Give train.first_host another.") from None
    return True
