import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from tests.support.serving import GatedDecoder, format_request, run_server, wait_until


@pytest.fixture(scope="module")
def short_timeout_client(table_directory):
    with run_server(table_directory / "model.zsl", timeout=0.3) as client:
        yield client


def read_until_closed(connection):
    data = b""
    with connection, suppress(ConnectionResetError):
        while chunk := connection.recv(65536):
            data += chunk
    return data


def test_a_large_body_gets_413(table_directory):
    with run_server(table_directory / "model.zsl", max_body_bytes=1000) as client:
        assert client.predict(b"[]".ljust(1000)) == []
        # The client reads the response only after it has sent all of the body.
        reply = client.post("/predict", bytes(20_000_000), {"Connection": "close"})
        assert "--max-body-mb" in reply.get_error(413)
        assert client.post("/predict", iter([bytes(600)] * 3)).status == 413  # chunked


def test_too_many_fields_rows_or_ranked_classes_get_413(table_client):
    assert "10020 fields" in table_client.post("/predict", [0] * 10_021).get_error(413)
    assert "100000 samples" in table_client.post("/predict", [[]] * 100_001).get_error(413)
    assert "top_k=32" in table_client.post("/predict?top_k=32", [[]] * 40_000).get_error(413)


def test_unfinished_uploads_have_bounded_memory_and_leave_the_queue_free(table_directory):
    model_path = table_directory / "model.zsl"
    with run_server(model_path, max_body_bytes=1000, max_queue=1) as client:
        with ExitStack() as stack:
            for _ in range(16):
                stack.enter_context(client.open_socket(format_request(bytes(990), 1000)))
            wait_until(lambda: client.post("/predict", b"[]".ljust(500)).status == 429)
            assert client.predict([]) == []
        wait_until(lambda: client.post("/predict", b"[]".ljust(500)).status == 200)


def test_a_full_queue_gets_429_until_a_client_leaves(cascade_path, photos):
    decoder = GatedDecoder()
    with run_server(cascade_path, decoder.create_predictor, max_queue=2) as client:
        decoder.gate.clear()
        decoder.batches.clear()
        with ThreadPoolExecutor() as pool:
            running = pool.submit(client.predict, photos[0])
            wait_until(lambda: decoder.batches)
            with client.open_socket(format_request(photos[1])):
                wait_until(lambda: client.read_metric("zsl_queued_requests") == 2)
                reply = client.post("/predict", photos[2])
                assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
                assert client.get("/health").status == 200
            wait_until(lambda: client.read_metric("zsl_queued_requests") == 1)
            decoder.gate.set()
            assert running.result()[0]["status"] != "error"
    assert len(decoder.batches) == 1


def test_stalled_clients_are_disconnected(short_timeout_client):
    complete_request = format_request(b"[]")
    messages = [b"", b"POST /pre", format_request(b"[", 2), complete_request + b"POST /pre"]
    connections = list(map(short_timeout_client.open_socket, messages))
    responses = list(map(read_until_closed, connections))
    assert [response[9:12] for response in responses] == [b"", b"", b"408", b"200"]


def test_slowly_sent_headers_do_not_extend_the_timeout(short_timeout_client):
    connection = short_timeout_client.open_socket(b"GET / HTTP/1.1\r\nX-Slow: ")
    with connection, pytest.raises(ConnectionError):
        for _ in range(500):
            connection.sendall(b"a")
            time.sleep(0.02)


def test_a_slow_prediction_is_not_a_timeout(cascade_path, photos):
    decoder = GatedDecoder()
    with run_server(cascade_path, decoder.create_predictor, timeout=0.3) as client:
        decoder.gate.clear()
        connection = client.open_socket(format_request(photos[0]))
        time.sleep(0.7)
        decoder.gate.set()
        assert read_until_closed(connection).startswith(b"HTTP/1.1 200")


def test_a_client_that_reads_nothing_does_not_block_the_shutdown(table_directory):
    # The record repeats the field, so the response is larger than the socket buffers.
    body = json.dumps({"time": "a" * 8_000_000}).encode()
    request = format_request(body).replace(b"/predict", b"/predict?keep_columns=time")
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        with run_server(table_directory / "model.zsl", timeout=1) as client:
            connection.connect(("127.0.0.1", client.port))
            connection.sendall(request)
            assert connection.recv(12) == b"HTTP/1.1 200"
        assert len(read_until_closed(connection)) < len(body)


def test_oversized_headers_are_rejected(table_client):
    connection = table_client.open_socket(b"GET / HTTP/1.1\r\nX-Large: ".ljust(65_537, b"a"))
    assert b"headers exceed" in read_until_closed(connection)
