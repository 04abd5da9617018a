"""Ray's private names."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from ray._private import node, ray_constants, worker


@contextlib.contextmanager
def kept_local() -> Iterator[None]:
    """Keeps a Ray that is started within it on loopback. `ray.init` has no options for this.

    It swaps 127.0.0.1 for the machine's public address unless clusters are off. And with the
    dashboard and usage statistics off, its API server still queries cloud metadata addresses.
    """
    settings = {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    os.environ.update(settings)
    with (
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server"),
    ):
        yield


@contextlib.contextmanager
def notices_to_stderr() -> Iterator[None]:
    """Sends Ray's notices to standard error.

    Even without `log_to_driver` it tells of a dead worker on standard output, among piped rows.
    """
    original = worker.print_worker_logs

    def redirected(data: Any, _: Any, *arguments: Any, **options: Any) -> None:
        original(data, sys.stderr, *arguments, **options)

    with mock.patch.object(worker, "print_worker_logs", redirected):
        yield
