"""The driver behind `--ray`: it sends texts to the workers, and gets their results in order."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from semkernel._utils.iteration import chunks
from semkernel._utils.private.ray import kept_local
from semkernel.errors import ServerError
from semkernel.ray import ClassifierStage

_BLOCK_ROWS = 128


class _ReportingStage:
    """Returns a failure to load as data. Ray would restart the worker, and print each traceback."""

    def __init__(self, **options: Any) -> None:
        self._failure = None
        try:
            self._stage = ClassifierStage(**options)
        except (ValueError, OSError, ImportError, ServerError) as error:
            self._failure = pa.table({"failure": [str(error)]})

    def __call__(self, batch: Any) -> Any:
        return self._stage(batch) if self._failure is None else self._failure


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Join a cluster, or for "local" start a private one on loopback."""
    with kept_local() if address == "local" else contextlib.nullcontext():
        ray.init(address, include_dashboard=False, log_to_driver=False, logging_level="error")
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = True
    try:
        yield
    except ray.exceptions.RayError as error:
        cause = re.findall(r"^[\w.]*(?:Error|Exception): (.*)", str(error), re.MULTILINE)
        raise ChildProcessError(f"a Ray worker failed: {cause[-1] if cause else error}") from error
    finally:
        ray.shutdown()


def label_in_order(
    texts: Iterable[str], stage_options: dict[str, Any], workers: int | None
) -> Iterator[list[list[Any]]]:
    """The records for `texts`, a block at a time. Only texts travel, so no disk is shared."""
    blocks, n_rows = [], 0
    for chunk in chunks(texts, _BLOCK_ROWS):
        rows = np.arange(n_rows, n_rows := n_rows + len(chunk))
        encodable = [text.encode(errors="replace").decode() for text in chunk]
        blocks.append(pa.table({"row": rows, "text": encodable}))
    if not blocks:
        return
    labelled = ray.data.from_blocks(blocks).map_batches(
        _ReportingStage,
        fn_constructor_kwargs=stage_options,
        batch_format="pyarrow",
        **_resources(
            workers, stage_options.get("device") != "cpu" and "server" not in stage_options
        ),
    )
    expected = 0
    for block in labelled.iter_batches(batch_size=None, batch_format="pyarrow"):
        if "failure" in block.column_names:
            raise ValueError(block["failure"][0].as_py())
        numbers, _, *results = (column.to_pylist() for column in block.columns)
        if numbers != list(range(expected, expected := expected + len(numbers))):
            raise RuntimeError("Ray returned rows out of order")
        yield [list(record) for record in zip(*results, strict=True)]


def _resources(workers: int | None, wants_gpus: bool) -> dict[str, Any]:
    """By default a worker for each GPU, or else for every four cores."""
    cluster = ray.cluster_resources()
    cores, gpus = int(cluster.get("CPU", 1)), int(cluster.get("GPU", 0)) * wants_gpus
    workers = workers or gpus or max(1, cores // 4)
    if workers > (most := gpus or cores):
        raise ValueError(f"{workers} workers asked for, but the cluster has room for {most}")
    largest_node = int(max(node["Resources"].get("CPU", 0) for node in ray.nodes()))
    share = {"num_gpus": 1} if gpus else {"num_cpus": min(cores // workers, largest_node)}
    return share | {"compute": ray.data.ActorPoolStrategy(size=workers)}
