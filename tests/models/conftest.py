import contextlib
import socket
import subprocess
import time

import pytest
import urllib3

from tests.conftest import SMOL, load_model, require_program

KEY = "secret-test-key"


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
    command += ["--api-key", KEY, "-c", "2048", "-t", "1", "--top-k", "2", "--repeat-penalty", "2"]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stderr=log) as server:
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 120
            while server.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(urllib3.exceptions.HTTPError):
                    if urllib3.request("GET", f"{url}/health", retries=False).status == 200:
                        break
                time.sleep(0.2)
            else:
                pytest.fail((folder / "log").read_text())
            yield url
        finally:
            server.kill()
            path.unlink()
