"""What a row costs with the default method: by its labels, and by the length of its text."""

import argparse
import functools
import random
import warnings
from pathlib import Path

import torch

import semkernel as sk
from benchmarks import machine
from benchmarks.paper.tasks import read
from benchmarks.timing import in_turns
from semkernel._utils.iteration import chunks

MODELS = ("google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct")
WORDS = ("banking", "travel", "food", "work")
LONG_TEXT = 500  # tokens


def by_labels(name: str, data: Path, n_rows: int, n_turns: int) -> list[str]:
    """The texts are of the 20 intents, so that the model does begin to spell those."""
    examples, rng = read(data / "clinc150/test.csv"), random.Random(0)
    intents = sorted({each.label for each in examples} - {"oos"})
    twenty = rng.sample([each for each in intents if len(each.split()) == 2], 20)
    texts = rng.sample([x.text for x in examples if x.label in twenty], n_rows * n_turns)
    as_code = [[x.upper().replace(" ", "_") for x in labels] for labels in (twenty, intents)]
    contenders = {len(x): sk.Classifier(name, x).classify for x in (WORDS, *as_code)}
    four, *many = in_turns(contenders, [texts[:2], *chunks(texts, n_rows)]).values()
    return [f"{1000 * four / n_rows:.0f} ms", *(f"{each / four:.2f}" for each in many)]


@torch.no_grad()
def by_length(name: str, data: Path, n_rows: int, n_turns: int) -> list[str]:
    """The plain pass is on the listed prompt, and gives only the last logits."""
    intents = sorted({each.label for each in read(data / "hwu64/test.csv")})
    few, many = sk.Classifier(name, WORDS), sk.Classifier(name, intents)
    plain = sk.Classifier(name, WORDS, method="constrained")
    model, tokenizer = plain.engine.source.model, plain.engine.tokenizer
    news = " ".join(each.text for each in read(data / "ag_news/test.csv")[:1000])
    pieces = chunks(tokenizer.encode(news, add_special_tokens=False, verbose=False), LONG_TEXT)
    batches = list(chunks(map(tokenizer.decode, pieces), n_rows))[: n_turns + 1]

    def one_pass(texts: list[str]) -> None:
        prompts = list(map(plain.prompt, texts))
        inputs = tokenizer(prompts, padding=True, add_special_tokens=False, return_tensors="pt")
        model(input_ids=inputs.input_ids.to(model.device), logits_to_keep=1, use_cache=False)

    contenders = {"plain": one_pass, "few": few.classify, "many": many.classify}
    base, *ours = in_turns(contenders, batches).values()
    return [f"{1000 * base / n_rows:.0f} ms", *(f"{each / base:.2f}" for each in ours)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rows", description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", nargs="*", default=MODELS)
    parser.add_argument("--causal", nargs="*", default=MODELS[1:], help="for the long texts")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore", sk.SemkernelWarning)
    print(machine.describe())

    def table(measure: functools.partial, names: list[str], sizes: tuple[int, ...]) -> list:
        return [[name, str(size), *measure(name, n_rows=size)] for name in names for size in sizes]

    given = {"data": options.data, "n_turns": options.turns}
    rows = table(functools.partial(by_labels, **given), options.models, (64, 1))
    header = ["Model", "Texts in a call", "A row with four words", "20 labels", "150 labels"]
    print(machine.markdown_table(header, rows))
    rows = table(functools.partial(by_length, **given), options.causal, (4, 1))
    header = ["Model", "Texts in a call", "A plain pass", "Four labels", "64 labels"]
    print(machine.markdown_table(header, rows))
