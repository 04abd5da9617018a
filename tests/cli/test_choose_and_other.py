"""`choose`, `--other` and `--encoder`."""

import json
from pathlib import Path

import pytest

from semkernel.cli.options import DEFAULT_ENCODER, ClassifierOptions
from semkernel.cli.setup import Setup
from tests.classifier.test_default_method import MANY
from tests.classifier.test_encoder_and_other import tiny_encoder
from tests.samples import ANSWERS, TEXTS, read_csv, write_csv

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_chosen_rows_keep_their_columns_and_can_be_fitted(cli, tiny_folder, suffix):
    import pandas as pd

    rows, options = pd.DataFrame({"id": range(60), "text": TEXTS}), ["-m", tiny_folder]
    getattr(rows, f"to_{suffix}")(f"in.{suffix}", index=False)
    options += ["-l", "joy,anger,fear"]
    cli("choose", f"in.{suffix}", "-n", 20, "-o", f"out.{suffix}", *options)
    chosen = getattr(pd, f"read_{suffix}")(f"out.{suffix}")
    assert list(chosen) == ["id", "text", "label", "chosen_rank"]
    assert chosen.text.tolist() == [TEXTS[i] for i in chosen.id]
    assert (chosen.chosen_rank.tolist(), chosen.label.count()) == ([*range(1, 21)], 0)
    chosen.assign(label=[ANSWERS[i] for i in chosen.id]).to_csv("done.csv", index=False)
    fit = "fit", "done.csv", "-o", "c.json", "--no-check", *options
    assert "drawn at random" in cli(*fit, "--max-error", 0.2, code=1).err
    assert "Fitted on 20 texts with answers" in cli(*fit).err
    assert "exists" in cli("choose", f"in.{suffix}", "-o", f"out.{suffix}", *options, code=1).err


def test_other_and_an_encoder_go_from_a_task_through_a_fit(cli, tiny_folder):
    task = {"labels": MANY, "other": "none", "model": tiny_folder}
    Path("task.yaml").write_text(json.dumps(task | {"encoder": str(tiny_encoder(Path("encoder")))}))
    answers = [*MANY[:2], "none"] * 20
    write_csv(Path("in.csv"), [("text", "label"), *zip(TEXTS, answers, strict=True)])
    cli("fit", "in.csv", "--task", "task.yaml", "-o", "c.json", "--no-check")
    assert " and encoder" in cli("classify", "in.csv", "-c", "c.json", "-o", "out.csv").err
    assert "p_none" in read_csv(Path("out.csv"))[0]
    assert "(encoder)" in cli("explain", "what joy", "-c", "c.json", "--task", "task.yaml").out
    assert "needs it" in cli("classify", "in.csv", "-c", "c.json", "--encoder", "none", code=1).err
    figures = cli("evaluate", "in.csv", "--task", "task.yaml", "--json", "-", "--resamples", 10)
    assert {"constrained", "auto", "calibrated"} <= json.loads(figures.out)["methods"].keys()


@pytest.mark.parametrize(
    ("options", "has_encoder"),
    [
        ({}, True),
        ({"question": "Mood?", "other": "other"}, True),
        ({"model": "google/flan-t5-base"}, False),
        ({"encoder": "none"}, False),
        ({"method": "semantic"}, False),
        ({"multi_label": True}, False),
        ({"template": ["{text}"]}, False),
        ({"labels": "yes,no"}, False),
    ],
    ids=str,
)
def test_only_the_default_model_brings_an_encoder(options, has_encoder):
    (setup := Setup(ClassifierOptions(**{"labels": "joy,fear"} | options))).settle_labels()
    assert setup.arguments.get("encoder") == (DEFAULT_ENCODER if has_encoder else None)


def test_random_rows_need_no_model_and_may_stand_behind_a_bound(cli):
    write_csv(Path("in.csv"), [["id", "text"], *((n, "a" * (n % 2)) for n in range(200))])

    def drawn(*options):
        cli("choose", "in.csv", "--random", "-n", "30", "-o", "out.csv", "--overwrite", *options)
        return read_csv(Path("out.csv"))

    rows = drawn("--seed", "1")
    assert list(rows[0]) == ["id", "text", "label"]  # without the rank, which `fit` would refuse
    assert len({row["id"] for row in rows if row["text"]}) == 30
    assert drawn("--seed", "1") == rows != drawn() != drawn()
