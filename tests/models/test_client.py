"""Waits, retries and proxies, against servers that misbehave."""

import threading

import pytest

import semkernel as sk
from semkernel.models.server import client
from semkernel.models.server.replies import Listing
from tests.models.conftest import serving

GOOD = '{"data": [{"id": "a"}]}'


def listed(url, timeout=9):
    return client.Client(url, timeout, 1).request(f"{url}/v1/models", Listing).data[0].id


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(client.time, "sleep", (found := []).append)
    return found


def failing(*waits, status=429):
    """Answers with each Retry-After in turn, and then well."""
    left = list(waits)
    return lambda r: (
        r.reply(status, "busy", Retry_After=left.pop(0)) if left else r.reply(200, GOOD)
    )


@pytest.mark.parametrize("status", [408, 429, 503])
def test_retry_after_is_kept_to(pauses, status):
    with serving(
        failing("0.5", "2", "Thu, 01 Jan 1970 00:00:00 GMT", "soon", status=status)
    ) as url:
        assert listed(url) == "a"
    assert pauses[:3] == [0.5, 2, 0]
    assert 2 <= pauses[3] <= 3


@pytest.mark.parametrize(
    "waits", [["3600"], ["inf"], ["4", "4", "4"], ["Fri, 01 Jan 2100 00:00:00 GMT"]], ids=str
)
def test_pauses_never_add_up_to_more_than_the_time_out(pauses, waits):
    with serving(failing(*waits)) as url, pytest.raises(sk.ServerError, match="asks to wait"):
        listed(url)
    assert sum(pauses) <= 9


def test_a_long_pause_is_announced(pauses):
    with serving(failing("30")) as url, pytest.warns(sk.SemkernelWarning, match="wait 30 s"):
        assert listed(url, timeout=60) == "a"


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\n\r\n", b"HTTP/1.0 200 OK\r\nSlow: "])
def test_a_reply_that_drips_times_out(pauses, start):
    over = threading.Event()

    def drip(request):
        request.wfile.write(start)
        while not over.wait(0.02):
            request.wfile.write(b" ")

    with serving(drip) as url:
        try:
            with (
                pytest.warns(sk.SemkernelWarning, match="asking again"),
                pytest.raises(sk.ServerError, match=r"no whole reply from .* in 0\.2 s"),
            ):
                listed(url, timeout=0.2)
        finally:
            over.set()


def test_the_environments_proxy_is_used_except_for_this_machine(monkeypatch):
    def naming(name):
        return serving(lambda request: request.reply(200, GOOD.replace('"a"', f'"{name}"')))

    with naming("direct") as url, naming("proxy") as proxy:
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy)
        monkeypatch.setenv("no_proxy", "")
        assert listed("http://models.invalid") == "proxy"
        assert listed(url) == listed(url.replace("127.0.0.1", "localhost")) == "direct"
