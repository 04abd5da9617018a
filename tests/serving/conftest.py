import contextlib
import threading
import time

import httpx2

from semkernel.serving import listening
from semkernel.serving.gate import Gate
from semkernel.serving.routes import app_for


@contextlib.contextmanager
def running(questions=None, classifier=None, key=None, queue=64):
    """A client of a real server on loopback, which runs in a thread. `log` has its lines."""
    log = []
    server = listening.server_for(Gate(app_for(questions, classifier), key, queue, log.append))
    with listening.listen("127.0.0.1", 0, has_key=False) as listener:
        client = httpx2.Client(base_url=listening.url_of(listener), trust_env=False, timeout=60)
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            with client:
                client.log = log
                yield client
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
