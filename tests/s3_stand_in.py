"""moto's S3 behind a relay that records requests and can spoil them.

To try another server, start it on loopback and name it in TEST_S3_ENDPOINT.
"""

import logging
import os
import threading
import uuid
from collections import namedtuple
from contextlib import closing, contextmanager, nullcontext
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import boto3
import pytest

from tests.hub_stand_in import serving

Request = namedtuple("Request", "method path")
# The connection ends: before the server hears of the request, once it has acted, or halfway through the reply.
DROP, LOSE_REPLY, CUT = "drop", "lose reply", "cut"


class _Relay(BaseHTTPRequestHandler):
    """`server.fault` is given each request, and may answer with a status or one of the faults above."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body, request = self.rfile.read(int(self.headers.get("Content-Length", 0))), Request(self.command, self.path)
        self.server.requests.append(request)
        # As Google's endpoint does with an upload.
        has_crc = any("checksum" in name.lower() or name.lower() == "x-amz-trailer" for name in self.headers)
        fault = 403 if has_crc else self.server.fault(request)
        self.close_connection = bool(fault)
        if isinstance(fault, int):
            self.send_error(fault)
        elif fault != DROP:
            reply, data = self._ask_behind(body)
            if fault != LOSE_REPLY:
                self.send_response_only(reply.status)
                length = reply.getheader("Content-Length", len(data))
                for name, value in reply.getheaders():
                    if name.lower() not in ("connection", "content-length", "transfer-encoding"):
                        self.send_header(name, value)
                self.send_header("Content-Length", length)
                self.end_headers()
                self.wfile.write(data[: len(data) // 2] if fault == CUT else data)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    def _ask_behind(self, body):
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        with self.server.one_at_a_time, closing(HTTPConnection(self.server.behind)) as connection:
            connection.request(self.command, self.path, body, headers)
            reply = connection.getresponse()
            return reply, reply.read()

    def log_message(self, *args):
        pass


@contextmanager
def s3_server():
    """Gives the relay. Its `environment` leads clients to it."""
    with _server_behind() as (behind, one_at_a_time), serving(_Relay) as relay:
        relay.socket.listen(256)
        keys = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "DEFAULT_REGION": "us-east-1"}
        settings = keys | {"ENDPOINT_URL": relay.url, "ENDPOINT_URL_S3": relay.url, "EC2_METADATA_DISABLED": "true"}
        relay.environment = {f"AWS_{name}": value for name, value in settings.items()}
        vars(relay).update(behind=behind, one_at_a_time=one_at_a_time, requests=[], fault=lambda request: None)
        yield relay


def new_bucket(relay):
    """Reached past the relay, and by boto3, so that tests see it independently of the code that they test."""
    relay.fault = lambda request: None
    relay.requests.clear()
    s3 = boto3.resource(
        "s3",
        "us-east-1",
        endpoint_url=f"http://{relay.behind}",
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
    )
    return s3.create_bucket(Bucket=uuid.uuid4().hex)


@contextmanager
def _server_behind():
    if endpoint := os.environ.get("TEST_S3_ENDPOINT"):
        yield urlsplit(endpoint).netloc, nullcontext()
        return
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    # moto checks a write's condition and then writes, in two steps.
    yield f"127.0.0.1:{server.get_host_and_port()[1]}", threading.Lock()
    server.stop()


@pytest.fixture(scope="module")
def s3():
    with s3_server() as relay:
        yield relay


@pytest.fixture
def bucket(s3, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    # botocore draws its pauses as a share of a growing limit.
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda self, context: 0)
    return new_bucket(s3)
