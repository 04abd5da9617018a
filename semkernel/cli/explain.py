"""`semkernel explain`."""

import dataclasses
import json
from typing import Annotated

import typer

from semkernel.cli import terminal
from semkernel.cli.options import ClassifierOptions
from semkernel.cli.setup import Setup


def explain(
    text: Annotated[str, typer.Argument(help="The text to classify.")],
    *,
    top: Annotated[int, typer.Option(help="How many votes to list.", min=1)] = 15,
    as_json: Annotated[bool, typer.Option("--json", help="Print every vote as JSON.")] = False,
    show_prompt: Annotated[bool, typer.Option("--show-prompt", help="Print it first.")] = False,
    options: ClassifierOptions,
) -> None:
    """Show which tokens voted for which label, and how much."""
    if not text.strip():
        raise ValueError("the text is empty")
    classifier = Setup(options).load()
    found = classifier.explain(text)
    if as_json:
        print(json.dumps(dataclasses.asdict(found) | {"votes": [v._asdict() for v in found.votes]}))
        return
    if show_prompt:
        print(*map(terminal.printable, classifier.prompt(text).split("\n")), "", sep="\n")
    ranked = sorted(found.probs.items(), key=lambda pair: -pair[1])[:top]
    terminal.show_table(["label", "probability"], [(name, f"{p:.3f}") for name, p in ranked])
    print()
    votes = sorted(found.votes, key=lambda vote: -vote.share)[:top]
    terminal.show_table(
        ["token", "votes for", "probability", "weight", "share of votes"],
        [
            (
                repr(token) if token else "several tokens",
                label,
                f"{p:.4f}",
                f"{w:.2f}",
                f"{share:.1%}",
            )
            for token, label, p, w, share in votes
        ],
    )
    print(f"\nlabel mass {found.label_mass:.2f}")
