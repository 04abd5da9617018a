"""`semkernel serve`."""

import dataclasses
import warnings
from typing import TYPE_CHECKING, Annotated

import typer

from semkernel._utils import extras
from semkernel.cli import terminal
from semkernel.cli.options import ClassifierOptions
from semkernel.cli.setup import Setup
from semkernel.errors import InputError

if TYPE_CHECKING:
    from semkernel.classifier.core import Classifier
    from semkernel.engine.question_cache import QuestionCache

_FOR_BOTH = "device", "dtype", "backend", "batch_size", "trust_remote_code"


def serve(
    *,
    host: Annotated[
        str, typer.Option(help="Any but loopback needs a key, in SEMKERNEL_SERVE_KEY.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes a free one.", min=0, max=65535)] = 8000,
    queue: Annotated[int, typer.Option(help="The most requests open at once.", min=1)] = 256,
    options: ClassifierOptions,
) -> None:
    """Offer a classifier, and typed questions in the System One format, over HTTP.

    A language model answers at /v1/systemone. Labels, a --classifier or a trained --model answer
    at /v1/classify.
    """
    extras.require("serve", "serve")
    from semkernel.serving import listening

    key = listening.key_of_environment()
    # The port first, so that nobody waits for a model to hear that it is taken.
    with listening.listen(host, port, key is not None) as listener:
        from semkernel.serving.gate import Gate
        from semkernel.serving.routes import app_for

        server = listening.server_for(Gate(app_for(*load(options)), key, queue, terminal.say))
        listening.stop_on_sigterm(server)
        url, who = listening.url_of(listener), "callers with the key" if key else "this machine"
        terminal.say(f"Listening on {url}, for {who}; the routes are described at {url}/docs")
        # A warning may quote a text, as a model's server echoed it. Callers get the notes.
        with warnings.catch_warnings(action="ignore"):
            server.run([listener])


def load(options: ClassifierOptions) -> "tuple[QuestionCache | None, Classifier | None]":
    """Loads what answers typed questions, and the classifier. If they can, they share a model."""
    from semkernel.engine.question_cache import QuestionCache

    setup = Setup(options)
    if not setup.has_labels:
        return setup.question_cache(), None
    if _has_two_models(setup, options):
        shared = {name: getattr(options, name) for name in _FOR_BOTH}
        own = {name: getattr(options, name) for name in ("classifier", "min_confidence")}
        asking = Setup(dataclasses.replace(options, classifier=None, min_confidence=None))
        return asking.question_cache(), _classifier(Setup(ClassifierOptions(**shared, **own)))
    classifier = _classifier(setup)
    if classifier.engine.classes:
        return None, classifier
    return QuestionCache(classifier.engine, system=options.system), classifier


def _has_two_models(setup: Setup, options: ClassifierOptions) -> bool:
    """Whether `--model` is a further one, and not the place to which the classifier's has moved."""
    from semkernel.models import loading

    if not (setup.saved and setup.saved.model) or setup.model == setup.saved.model:
        return False
    try:
        loading.check_exists(setup.saved.model, options.trust_remote_code)
    except InputError:
        return False
    return setup.own_classes() is None


def _classifier(setup: Setup) -> "Classifier":
    setup.settle_labels()
    setup.tell_error_bound()
    return setup.load()
