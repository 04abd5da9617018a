"""Many callers at once, some of whom send nonsense or leave. Every answer is checked."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, HTTPException
from typing import Any, NamedTuple

import semkernel as sk

JSON = {"Content-Type": "application/json"}
_WORDS = ["I", "lost", "my", "card", "and", "found", "it", "what", "joy", "anger", "of", "fear"]
_MALFORMED = "{", '{"texts": 7}', '{"model": "m", "state": "a", "questions": {"q": {"type": "x"}}}'
_SHARE_MALFORMED = _SHARE_ABANDONED = 0.1


class Case(NamedTuple):
    """A request, and the probabilities that each of its rows or questions gets alone."""

    path: str
    body: str
    expected: list[dict[str, float]]


def cases(classifier: sk.Classifier, judge: sk.Judge, n: int) -> list[Case]:
    rng, found = random.Random(0), []
    for _ in range(n // 2):
        texts = [" ".join(rng.choices(_WORDS, k=rng.randint(1, 20))) for _ in range(4)]
        alone = [classifier.classify([text], warn=False).ranked()[0] for text in texts]
        size = rng.randint(1, len(texts))
        found.append(Case("/v1/classify", json.dumps({"texts": texts[:size]}), alone[:size]))
        questions = {"q": {"type": "choice", "criteria": dict.fromkeys(rng.sample(_WORDS[6:], 2))}}
        body = json.dumps({"model": "any", "state": texts[0], "questions": questions})
        found.append(
            Case("/v1/systemone", body, judge.classify(texts[:1], questions)["q"].ranked())
        )
    return found


def run(url: str, asked: list[Case], n_requests: int, callers: int, seed: int = 0) -> Counter[str]:
    """Counts the requests that were right, refused, abandoned, wrong and lost."""

    def caller(number: int) -> Counter[str]:
        rng, connection = random.Random(f"{seed} {number}"), HTTPConnection(url.split("/")[2])
        turns = range(number, n_requests, callers)
        counts = Counter(_one(connection, rng.choice(asked), rng.random()) for _ in turns)
        connection.close()
        return counts

    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(caller, range(callers)), Counter())


def _one(connection: HTTPConnection, case: Case, lot: float) -> str:
    is_malformed = lot < _SHARE_MALFORMED
    body = _MALFORMED[int(lot * 1000) % len(_MALFORMED)] if is_malformed else case.body
    try:
        connection.request("POST", case.path, body.encode(), JSON)
        if lot > 1 - _SHARE_ABANDONED:
            connection.close()
            return "abandoned"
        reply = connection.getresponse()
        content = json.load(reply)
    except (OSError, HTTPException):
        connection.close()
        return "lost"
    if is_malformed:
        return "refused" if reply.status == 422 and content["detail"] else "wrong"
    if reply.status != 200:
        return "lost"
    return "right" if _matches(content, case.expected) else "wrong"


def _matches(content: Any, expected: list[dict[str, float]]) -> bool:
    rows = content.get("results") or content["answers"].values()
    return len(rows) == len(expected) and all(
        abs(row["probabilities"].get(label, -1) - p) < 1e-4
        for row, alone in zip(rows, expected, strict=True)
        for label, p in alone.items()
    )
