"""The routes: typed questions, a classifier's labels, and what the server runs."""

import datetime
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from fastapi.security import HTTPBearer

import semkernel
from semkernel._utils.progress import Progress
from semkernel.classifier.core import Classifier
from semkernel.engine.question_cache import Outcome, Pair, QuestionCache, as_state
from semkernel.engine.system_one import checked_questions
from semkernel.errors import InputError, ServerError
from semkernel.scoring.labels import name_of
from semkernel.serving import schemas
from semkernel.serving.batching import Batcher
from semkernel.serving.limits import (
    MAX_CHARACTERS,
    MAX_OPTIONS,
    AsciiResponse,
    refusal,
    unprocessable,
)

_STATES_IN_A_BATCH = 16
_FAULTS_TOLD = 10


def app_for(questions: QuestionCache | None, classifier: Classifier | None) -> FastAPI:
    """Builds the app. A route for which there is no model answers 404."""
    app = FastAPI(title="semkernel", version=semkernel.__version__, redoc_url=None)
    app.exception_handler(Exception)(_as_response)
    for kind in (RequestValidationError, HTTPException, 400, InputError, ServerError):
        app.exception_handler(kind)(_as_response)
    # The gate checks the key. This gives the docs' page a place to enter it.
    keyed = [Depends(HTTPBearer(auto_error=False))]
    thread = ThreadPoolExecutor(1)  # one forward pass already fills the cores or the GPU
    asking = Batcher(partial(_outcomes, questions), _STATES_IN_A_BATCH, thread)
    size = classifier.engine.source.batch_size if classifier else 0
    classifying = Batcher(partial(_results, classifier), size, thread)
    listed = schemas.ModelList(models=list(_models(questions, classifier)))

    @app.post("/v1/systemone", response_model=schemas.SystemOneResponse, dependencies=keyed)
    async def system_one(request: schemas.SystemOneRequest) -> Response:
        """Answer typed questions about a state."""
        if questions is None:
            raise HTTPException(
                404, "typed questions need a language model; serve one with --model"
            )
        typed, state = checked_questions(request.questions), as_state(request.state)
        _check_length(state, "state")
        if sum(len(each.options) for each in typed.values()) > MAX_OPTIONS:
            raise unprocessable(f"there are over {MAX_OPTIONS} options in all", "questions")
        [found] = await asking.results([[(state, each) for each in typed.values()]])
        outcomes: dict[str, Outcome] = dict(zip(typed, found, strict=True))
        for key, outcome in outcomes.items():
            outcome.check(f"question {key!r} has no answer")
        n_tokens = sum(each.n_tokens for each in found)
        return AsciiResponse(
            {
                "model": questions.engine.model_name,
                "answers": {key: typed[key].answer(x.probs) for key, x in outcomes.items()},
                "usage": {"input_tokens": n_tokens, "output_tokens": 0},
                "notes": {key: x.notes for key, x in outcomes.items() if x.notes},
            }
        )

    @app.post("/v1/classify", response_model=schemas.ClassifyResponse, dependencies=keyed)
    async def classify(request: schemas.ClassifyRequest) -> Response:
        """Give each text a prediction or an abstention, and a probability for each label."""
        if classifier is None:
            raise HTTPException(
                404, "there are no labels; serve some with --classifier or --labels"
            )
        texts = classifier.question.layout.texts(request.texts)
        for row, text in enumerate(texts):
            _check_length(text, "texts", row)
        results = await classifying.results(texts)
        return AsciiResponse({"model": classifier.engine.model_name, "results": results})

    @app.get("/v1/models", dependencies=keyed)
    async def models() -> schemas.ModelList:
        """List what the server runs."""
        return listed

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answer at once, however long the queue is. It needs no key."""
        return {"status": "ok"}

    @app.get("/", include_in_schema=False)
    async def front_page() -> Response:
        return RedirectResponse("docs")

    return app


def _outcomes(questions: Any, requests: list[list[Pair]], go_on: Progress) -> list[list[Outcome]]:
    found = iter(questions.outcomes([pair for pairs in requests for pair in pairs], go_on))
    return [list(islice(found, len(pairs))) for pairs in requests]


def _results(classifier: Any, texts: list[str], go_on: Progress) -> Sequence[dict[str, Any]]:
    found = classifier.classify(texts, progress=go_on, warn=False)
    rows = zip(found.prediction, found.confidence, found.ranked(), found.notes, strict=True)
    return [
        {
            "prediction": [*map(name_of, label)] if isinstance(label, list) else name_of(label),
            "confidence": None if math.isnan(confidence) else confidence,
            "probabilities": {name_of(each): p for each, p in ranked.items()},
            "notes": notes,
        }
        for label, confidence, ranked, notes in rows
    ]


def _check_length(text: str, *place: str | int) -> None:
    if len(text) > MAX_CHARACTERS:
        raise unprocessable(f"it has over {MAX_CHARACTERS:,} characters", *place)


def _models(
    questions: QuestionCache | None, classifier: Classifier | None
) -> Iterator[schemas.ListedModel]:
    uses: dict[str, list[str]] = {}
    if questions:
        uses[str(questions.engine.model_name)] = ["Answers typed questions at /v1/systemone."]
    if classifier:
        known = classifier.definition
        fields = ", ".join((*known.layout.named, *(known.layout.columns or ())))
        uses.setdefault(str(known.model), []).extend(
            [f"Gives the labels {', '.join(known.labels.names)} at /v1/classify."]
            + [f"Reads {fields}."] * bool(fields)
            + [str(known.error_bound)] * bool(known.error_bound)
        )
    today = datetime.date.today().isoformat()
    for name, said in uses.items():
        yield schemas.ListedModel(name=name, description=" ".join(said), release_date=today)


async def _as_response(_: Request, error: Any) -> Response:
    """Turns any error into a JSON response with the fitting status."""
    if isinstance(error, RequestValidationError):  # without the input, which may be megabytes
        faults = error.errors()[:_FAULTS_TOLD]
        return refusal(422, [{key: x[key] for key in ("loc", "msg", "type")} for x in faults])
    if isinstance(error, InputError):
        error = unprocessable(error)
    elif getattr(error, "status_code", None) == 400:  # FastAPI's, for what `json` cannot decode
        error = unprocessable("the body is not JSON in UTF-8, or is nested too deeply")
    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail)
    if isinstance(error, ServerError):  # its message holds an address, and may quote another's text
        return refusal(502, "the server that runs the model gave no usable answer")
    return refusal(500, "internal error; the server's log has the place")
