"""Running the requests that wait at the same time as one batch."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from itertools import chain, islice
from typing import Any

from semkernel._utils.progress import Progress
from semkernel.errors import ServerError

Run = Callable[[list[Any], Progress], Sequence[Any]]  # gives a result for each item
_PAUSE_SHARE, _LONGEST_PAUSE = 0.02, 0.05  # of the last batch's time, and in seconds


class _AbandonedError(Exception):
    """Every caller in a batch has left."""


class _Caller:
    """One request's items, and the results that it has so far."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.waiting, self.n_items = deque(items), len(items)
        self.results: list[Any] = []
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()


_Shares = list[tuple[_Caller, list[Any]]]  # each call with its items in a batch


class Batcher:
    """Deals the waiting calls' items into batches, in turn, so that a long call blocks no other.

    A lone call starts at once, and those that arrive while a batch runs make up the next.
    """

    def __init__(self, run: Run, size: int, thread: Executor) -> None:
        self._run, self._size, self._thread = run, size, thread
        self._calls: deque[_Caller] = deque()
        self._worker: asyncio.Task[None] | None = None

    async def results(self, items: Sequence[Any]) -> list[Any]:
        """Gives each item's result. Cancelling this drops the items that are still to run."""
        if not items:
            return []
        self._calls.append(call := _Caller(items))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            await call.finished
        finally:
            call.waiting.clear()  # it stays in the queue until its turn, and need hold no text
        return call.results

    async def _work(self) -> None:
        while shares := self._next_batch():
            start = time.perf_counter()
            await self._answer(shares)
            # Those who were just answered often ask again at once, and would miss the next batch.
            if len(shares) > 1 and sum(len(call.waiting) for call in self._calls) < self._size:
                await asyncio.sleep(
                    min(_PAUSE_SHARE * (time.perf_counter() - start), _LONGEST_PAUSE)
                )

    def _next_batch(self) -> _Shares:
        shares: dict[_Caller, list[Any]] = {}
        room = self._size
        while self._calls and room:
            if not (call := self._calls.popleft()).finished.done():
                shares.setdefault(call, []).append(call.waiting.popleft())
                room -= 1
                if call.waiting:
                    self._calls.append(call)
        return list(shares.items())

    async def _answer(self, shares: _Shares) -> None:
        """Runs a batch. If it fails, its halves are tried, until the fault is with one caller."""
        try:
            running = self._thread.submit(self._unless_abandoned, shares)
            results = iter(await asyncio.wrap_future(running))
        except Exception as error:
            if len(shares) > 1 and not isinstance(error, ServerError):
                await self._answer(shares[: len(shares) // 2])
                await self._answer(shares[len(shares) // 2 :])
                return
            for call, _ in shares:
                if not call.finished.done():
                    call.finished.set_exception(error)
            return
        for call, items in shares:
            call.results += islice(results, len(items))
            if len(call.results) == call.n_items and not call.finished.done():
                call.finished.set_result(None)

    def _unless_abandoned(self, shares: _Shares) -> Sequence[Any]:
        def go_on(_: float) -> None:  # the engine calls this after each forward pass
            if all(call.finished.done() for call, _ in shares):
                raise _AbandonedError

        go_on(0)
        return self._run(list(chain.from_iterable(items for _, items in shares)), go_on)
