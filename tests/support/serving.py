"""Servers on a free loopback port, and a client for them. It imports no torch."""

import json
import os
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from typing import NamedTuple

import pytest

from zsl_runtime import Predictor
from zsl_runtime.serving.config import ServerConfig
from zsl_runtime.serving.server import Server

TIMEOUT_SECONDS = 30


class Reply(NamedTuple):
    status: int
    headers: object
    body: bytes

    def parse_json(self, status=200):
        assert self.status == status, self.body
        return json.loads(self.body)

    def get_error(self, status):
        return self.parse_json(status)["error"]


class Client:
    def __init__(self, url):
        self.url = url
        self.port = int(url.rpartition(":")[2])

    def send_request(self, method, path, body=None, headers=None):
        """Send one request on a new connection. A list or a dict is sent as JSON."""
        if isinstance(body, list | dict):
            body = json.dumps(body)
        with closing(HTTPConnection("127.0.0.1", self.port, TIMEOUT_SECONDS)) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def get(self, path, headers=None):
        return self.send_request("GET", path, None, headers)

    def post(self, path, body=None, headers=None):
        return self.send_request("POST", path, body, headers)

    def predict(self, body, query=""):
        return self.post(f"/predict?{query}", body).parse_json()

    def open_socket(self, data=b""):
        connection = socket.create_connection(("127.0.0.1", self.port), TIMEOUT_SECONDS)
        connection.sendall(data)
        return connection

    def read_metric(self, name):
        """Return the value of the series `name`, which includes its labels; 0 if it is absent."""
        lines = self.get("/metrics").body.decode().splitlines()
        return float(dict(line.rsplit(" ", 1) for line in lines).get(name, 0))


@contextmanager
def run_server(model_path, create_predictor=None, **settings):
    """Run a server in a thread of this process, and yield its client."""
    create_predictor = create_predictor or partial(Predictor, device="cpu", threads=2)
    server = Server(model_path, create_predictor, ServerConfig(port=0, **settings))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        yield Client(server.url)
    finally:
        server.stop()
        thread.join(TIMEOUT_SECONDS)
    assert not thread.is_alive()


@contextmanager
def run_server_process(command, *arguments, token=""):
    """Run `zsl serve` with the program `command`, and yield the process and its client."""
    with subprocess.Popen(
        [*command, "serve", *map(str, arguments), "--port", "0"],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"ZSL_TOKEN": token},
    ) as process:
        try:
            yield process, Client(process.stdout.readline().split()[-1])
        finally:
            process.kill()


class GatedDecoder:
    """Records each batch's names, blocks it until `gate` is set, and fails on the name "fail"."""

    def __init__(self):
        self.gate = threading.Event()
        self.batches = []

    def wrap_pipeline(self, pipeline):
        self._decoder = pipeline.decoder
        return replace(pipeline, decoder=self)

    def create_predictor(self, bundle):
        self.gate.set()  # for the warm-up
        predictor = Predictor(bundle, "cpu", threads=1)
        predictor.pipeline = self.wrap_pipeline(predictor.pipeline)
        return predictor

    def decode(self, batch):
        self.batches.append(list(batch.names))
        assert self.gate.wait(TIMEOUT_SECONDS)
        if "fail" in batch.names:
            raise RuntimeError("the decoder has failed")
        return self._decoder.decode(batch)


def format_request(body, content_length=None):
    """Return the bytes of a request to /predict."""
    size = len(body) if content_length is None else content_length
    return b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (
        size,
        body,
    )


def encode_multipart(*files):
    """Return the body and the headers for (filename, content) pairs. None is a text field."""
    body = b""
    for filename, content in files:
        suffix = "" if filename is None else f'; filename="{filename}"'
        header = f'--boundary\r\nContent-Disposition: form-data; name="file"{suffix}\r\n\r\n'
        body += header.encode() + content + b"\r\n"
    return body + b"--boundary--\r\n", {"Content-Type": "multipart/form-data; boundary=boundary"}


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def _approximate(value):
    if isinstance(value, dict):
        return {key: _approximate(item) for key, item in value.items() if key != "input"}
    if isinstance(value, list | tuple):
        return list(map(_approximate, value))
    return pytest.approx(value, rel=1e-3, abs=1e-4) if isinstance(value, float) else value


def assert_records_match(records, predictions):
    """Compare all fields but `input`. The batch size may change a float's last bits."""
    actual = [{key: value for key, value in item.items() if key != "input"} for item in records]
    assert actual == [_approximate(prediction.to_dict()) for prediction in predictions]
