import os
import signal
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tests.support.commands import ZSL_COMMAND
from tests.support.serving import TIMEOUT_SECONDS, format_request, run_server_process, wait_until
from zsl_cli.main import app
from zsl_runtime import InputError


def is_listening(client):
    try:
        client.open_socket().close()
    except ConnectionError:
        return False
    return True


def test_serve_drains_on_sigterm(table_directory, tmp_path):
    token_path = tmp_path / "token"
    token_path.write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    arguments = [table_directory / "model.zsl", "--token-file", token_path]
    headers = b"\r\nAuthorization: Bearer s3cret\r\nExpect: 100-continue\r\n"
    with run_server_process(ZSL_COMMAND, *arguments) as (process, client):
        assert client.url.startswith("http://127.0.0.1:")
        assert client.post("/predict", []).status == 401
        with client.open_socket(format_request(b"", 2).replace(b"\r\n", headers, 1)) as connection:
            assert connection.recv(1024).startswith(b"HTTP/1.1 100")
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_listening(client))
            connection.sendall(b"[]")
            assert connection.recv(1024).startswith(b"HTTP/1.1 200")
        assert process.wait(TIMEOUT_SECONDS) == 0


def invoke_serve(*arguments, token=""):
    arguments = ["serve", *map(str, arguments)]
    CliRunner().invoke(app, arguments, env={"ZSL_TOKEN": token}, catch_exceptions=False)


def test_serve_checks_the_token_before_the_model(tmp_path):
    # The model is missing, so that nothing could listen even if the checks failed.
    arguments = [tmp_path / "missing.zsl", "--port", 0]
    with pytest.raises(InputError, match="needs a token"):
        invoke_serve(*arguments, "--host", "0.0.0.0")
    with pytest.raises(InputError, match="printable ASCII"):
        invoke_serve(*arguments, "--token-file", os.devnull)
    with pytest.raises(InputError, match="printable ASCII"):
        invoke_serve(*arguments, token="two words")


def test_serve_reports_a_port_in_use(table_directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(InputError, match=f"port {port}: Address already in use"):
            invoke_serve(table_directory / "model.zsl", "--port", port)


def test_other_commands_import_no_server_library():
    code = "import sys, zsl_cli.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"starlette", "uvicorn", "prometheus_client", "asyncio"} & set(modules)
