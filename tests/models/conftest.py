import contextlib
import json
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest

from tests.conftest import SMOL, load_model, require_program

KEY = "secret-test-key"


@contextlib.contextmanager
def serving(answer):
    """The URL of a server that calls `answer(request)`, which has `path`, `body` and `reply`."""

    class Request(BaseHTTPRequestHandler):
        def do_POST(self):
            self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "0")
            with contextlib.suppress(ConnectionError):
                answer(self)

        do_GET = do_POST

        def reply(self, status, content, **headers):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(content.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Request) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("SEMKERNEL_API_KEY", KEY)


@pytest.fixture(scope="module")
def llama_server(tmp_path_factory):
    """The URL of a real llama.cpp server that runs SmolLM2-135M."""
    require_program("llama-server")
    from tests.models.gguf_export import write_gguf

    folder = tmp_path_factory.mktemp("llama")
    write_gguf(*load_model(SMOL), path := folder / "SmolLM2-135M-Instruct-f32.gguf")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(port)]
    # Sampling defaults that would show in the probabilities, were those not the raw ones.
    command += ["--api-key", KEY, "-c", "256", "-t", "1", "--top-k", "2", "--repeat-penalty", "2"]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stderr=log) as server:
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 120
            while server.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(httpx2.HTTPError):
                    if httpx2.get(f"{url}/health").status_code == 200:
                        break
                time.sleep(0.2)
            else:
                pytest.fail((folder / "log").read_text())
            yield url
        finally:
            server.kill()
            path.unlink()
