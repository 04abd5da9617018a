"""The driver behind `--ray`: it sends texts to the workers, and gets their results in order."""

import contextlib
import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator

import ray

from semkernel._utils.iteration import chunks
from semkernel._utils.private.ray import kept_local, notices_to_stderr
from semkernel.cli.display import Cells
from semkernel.cli.labellers import Labeller
from semkernel.cli.ray_pool import Pool, failure, reason_for
from semkernel.errors import InputError

_BLOCK_ROWS = 128
_BLOCKS_AHEAD = 4  # for each worker, so that the others go on while one is slow


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Joins a cluster, or for "local" starts a private one on loopback."""
    with contextlib.ExitStack() as stack:
        # Ray logs harmless things as errors. Real failures arrive as exceptions.
        if not os.environ.get("SEMKERNEL_DEBUG"):
            os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
            logging.disable()
            stack.callback(logging.disable, logging.NOTSET)
        stack.enter_context(notices_to_stderr())
        with kept_local() if address == "local" else contextlib.nullcontext():
            ray.init(address, include_dashboard=False, log_to_driver=False, logging_level="error")
        stack.callback(ray.shutdown)
        try:
            yield
        except ray.exceptions.RayError as error:
            raise failure(reason_for(error)) from error


def label_in_order(
    texts: Iterable[str], labeller: Labeller, workers: int | None, wants_gpus: bool = False
) -> Iterator[list[Cells]]:
    """Yields the texts' cells, a block at a time. Only texts travel, so no disk is shared.

    It reads no more than a few blocks for each worker beyond those that it has yielded.
    """
    size, share = _resources(workers, wants_gpus)
    with contextlib.closing(Pool(labeller, size, share)) as pool:
        window: deque[int] = deque()
        for number, block in enumerate(chunks(texts, _BLOCK_ROWS)):
            pool.submit(number, block)
            window.append(number)
            if len(window) == size * _BLOCKS_AHEAD:
                yield pool.result(window.popleft())
        yield from map(pool.result, window)


def _resources(workers: int | None, wants_gpus: bool) -> tuple[int, dict[str, int]]:
    """Chooses how many workers, and each one's share: by default a GPU, or else four cores."""
    cluster = ray.cluster_resources()
    cores, gpus = int(cluster.get("CPU", 1)), int(cluster.get("GPU", 0)) * wants_gpus
    workers = workers or gpus or max(1, cores // 4)
    if workers > (most := gpus or cores):
        raise InputError(f"{workers} workers asked for, but the cluster has room for {most}")
    largest_node = int(max(node["Resources"].get("CPU", 0) for node in ray.nodes()))
    return workers, {"num_gpus": 1} if gpus else {"num_cpus": min(cores // workers, largest_node)}
