"""`semkernel explain`."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from semkernel.cli import terminal
from semkernel.cli.options import ClassifierOptions
from semkernel.cli.setup import Setup
from semkernel.errors import InputError

if TYPE_CHECKING:
    from semkernel.classifier.explanation import TokenVote


def explain(
    text: Annotated[str, typer.Argument(help="The text to classify.")],
    *,
    top: Annotated[int, typer.Option(help="How many votes to list for each prompt.", min=1)] = 15,
    as_json: Annotated[bool, typer.Option("--json", help="Print every vote as JSON.")] = False,
    show_prompt: Annotated[bool, typer.Option("--show-prompt", help="Print the prompts.")] = False,
    options: ClassifierOptions,
) -> None:
    """Show which tokens voted for which label, and how much."""
    if not text.strip():
        raise InputError("the text is empty")
    (setup := Setup(options)).settle_labels()
    classifier = setup.load()
    found = classifier.explain(text)
    if as_json:
        prompts = [each._asdict() | {"votes": _as_json(each.votes)} for each in found.prompts]
        print(json.dumps(vars(found) | {"votes": _as_json(found.votes), "prompts": prompts}))
        return
    if show_prompt:
        terminal.show_prompts([each.prompt for each in found.prompts])
        print()
    ranked = sorted(found.probs.items(), key=lambda pair: -pair[1])[:top]
    terminal.show_table(["label", "probability"], [(name, f"{p:.3f}") for name, p in ranked])
    for number, asked in enumerate(found.prompts, 1):
        print()
        if len(found.prompts) > 1:
            print(f"prompt {number}: {asked.share:.1%} of the votes")
        _show_votes(asked.votes[:top])
    print(f"\nlabel mass {found.label_mass:.2f}")
    if found.correction:
        print(f"the votes were then corrected by {terminal.printable(found.correction)}")


def _as_json(votes: "list[TokenVote]") -> list[dict[str, Any]]:
    return [vote._asdict() for vote in votes]


def _show_votes(votes: "list[TokenVote]") -> None:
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
