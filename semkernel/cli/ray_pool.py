"""The workers behind `--ray`: each takes one block at a time, and a dead one is replaced."""

import functools
import re
import warnings
from collections import deque
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError

from semkernel.cli.labellers import Labeller
from semkernel.errors import USER_ERRORS, InputError, SemkernelWarning

_TRIES = 3


class _Order(NamedTuple):
    number: int | None = None  # the block's; None only asks a worker to get ready
    texts: tuple[str, ...] = ()
    deaths: int = 0


class _Labelled(NamedTuple):
    records: list[list[Any]]
    failure: str | None = None  # as text, since not every exception survives pickling
    warnings: tuple[str, ...] = ()


class _Worker:
    """Labels blocks. It loads in its first call, as a failing constructor looks like a death."""

    def __init__(self, labeller: Labeller) -> None:
        self._labeller = labeller

    def label(self, texts: tuple[str, ...]) -> _Labelled:
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                records = self._labeller.cells(texts)
            ours = [str(each.message) for each in caught if each.category is SemkernelWarning]
            return _Labelled(records, warnings=tuple(dict.fromkeys(ours)))
        except USER_ERRORS as error:
            return _Labelled([], str(error) or type(error).__name__)


class Pool:
    """Deals blocks out to workers, and gives the block of a dead one to another.

    Ray's own retries would hold a block until its worker is back: never, if the node is gone.
    """

    def __init__(self, labeller: Labeller, size: int, share: dict[str, int]) -> None:
        self._new_worker = functools.partial(ray.remote(**share)(_Worker).remote, labeller)
        self._waiting: deque[_Order] = deque()
        self._running: dict[Any, tuple[Any, _Order]] = {}
        self._idle: list[Any] = []
        self._done: dict[int, list[list[Any]]] = {}
        for _ in range(size):
            self._send(self._new_worker(), _Order())

    def submit(self, number: int, texts: list[str]) -> None:
        self._waiting.append(_Order(number, tuple(texts)))
        self._dispatch()

    def result(self, number: int) -> list[list[Any]]:
        while number not in self._done:
            [call], _ = ray.wait(list(self._running))
            self._receive(call)
            self._dispatch()
        return self._done.pop(number)

    def close(self) -> None:
        if ray.is_initialized():  # or `kill` would start a Ray, and not on loopback
            for worker in [*self._idle, *(worker for worker, _ in self._running.values())]:
                ray.kill(worker)

    def _send(self, worker: Any, order: _Order) -> None:
        self._running[worker.label.remote(order.texts)] = worker, order

    def _dispatch(self) -> None:
        while self._idle and self._waiting:
            self._send(self._idle.pop(), self._waiting.popleft())

    def _receive(self, call: Any) -> None:
        worker, order = self._running.pop(call)
        self._idle.append(worker)
        try:
            result = ray.get(call)
        except RayTaskError as error:
            # Ray's error also has its cause's type, and so could pass for the user's mistake.
            raise RuntimeError("an internal error in a Ray worker") from error
        except RayError as error:
            ray.kill(self._idle.pop())  # it may only be out of reach
            self._retry(order._replace(deaths=order.deaths + 1), error)
            return
        for message in result.warnings:
            warnings.warn(message, SemkernelWarning, stacklevel=1)
        if result.failure is not None:
            raise InputError(result.failure) if order.number is None else failure(result.failure)
        if order.number is not None:
            self._done[order.number] = result.records

    def _retry(self, order: _Order, error: RayError) -> None:
        is_block = order.number is not None
        if order.deaths == _TRIES:
            when = "on the same rows" if is_block else "while loading"
            raise failure(f"it died {_TRIES} times {when}: {reason_for(error)}") from error
        if is_block:
            self._waiting.appendleft(order)
        self._send(self._new_worker(), _Order() if is_block else order)
        while self._idle:  # any that died along with it must not use up the block's tries
            self._send(self._idle.pop(), _Order())


def failure(reason: str) -> ChildProcessError:
    return ChildProcessError(f"a Ray worker failed: {reason}")


def reason_for(error: RayError) -> str:
    """Finds the last exception that Ray quotes, or else all that it says."""
    quoted = re.findall(r"^[\w.]*(?:Error|Exception): (.*)", str(error), re.MULTILINE)
    return quoted[-1] if quoted else " ".join(str(error).split())
