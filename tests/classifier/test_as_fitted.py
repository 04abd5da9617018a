"""A fitted classifier keeps to its rows' form and its model, and its file to itself."""

import copy
import hashlib
import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch

import semkernel as sk
from semkernel.classifier import saved
from semkernel.evaluation import methods
from tests.cli.conftest import cli  # noqa: F401
from tests.generation import tiny
from tests.samples import TEXTS, read_csv, write_csv

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")
ROWS = [{"subject": f"No. {n}", "body": text} for n, text in enumerate(TEXTS[:12])]


def fitted(model, texts=TEXTS[:12], **options):
    options.setdefault("tokenizer", None if isinstance(model, str) else tiny.tokenizer())
    return sk.Classifier(model, tiny.WORDS, **options).fit(texts, class_shares="even")


def with_lora(model, seed=0):
    torch.manual_seed(seed)
    lora = peft.LoraConfig(
        target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, lora).eval().requires_grad_(False)


def test_rows_of_another_form_are_refused(tiny_folder, tmp_path):
    mixed = [dict(reversed(row.items())) if n % 2 else row for n, row in enumerate(ROWS)]
    classifier = fitted(tiny_folder, mixed)
    expected = fitted(tiny_folder, ROWS).predict_proba(ROWS)
    np.testing.assert_allclose(classifier.predict_proba(mixed), expected, atol=1e-5)
    with pytest.raises(sk.InputError, match="fitted on records with subject, body"):
        classifier.predict(TEXTS[:1])
    with pytest.raises(sk.InputError, match="fitted on strings"):
        fitted(tiny_folder).predict(ROWS)

    classifier.save(path := tmp_path / "c.json")
    for option in {"columns": ["body"]}, {"max_length": 200}, {"prune": 0.5}:
        with pytest.raises(sk.InputError, match=f"was fitted with {min(option)}="):
            sk.Classifier.load(path, **option)
    assert classifier.fit(TEXTS[:12]).predict(TEXTS[:1])[0] in tiny.WORDS


def test_another_fit_learns_its_own_fields_and_needs_them_in_every_row(tiny_folder):
    classifier = fitted(tiny_folder, [{"body": text} for text in TEXTS[:12]])
    assert "subject: No. 0" in classifier.fit(ROWS).prompt(ROWS[0])
    with pytest.raises(sk.InputError, match=r"texts\[12\] lacks 'subject'"):
        classifier.fit([*ROWS, {"body": "Hi"}])


def test_no_row_is_fitted_on_whose_answer_the_prompt_shows(tiny_folder):
    classifier = sk.Classifier(tiny_folder, tiny.WORDS, examples={TEXTS[0].upper(): "joy"})
    assert classifier.fit(TEXTS[:12], tiny.WORDS * 4, check=False).fit_report.n_texts == 11
    fresh = sk.Classifier(tiny_folder, tiny.WORDS, examples={TEXTS[0]: "joy"}, method="semantic")
    assert methods.from_classifier(fresh, TEXTS[:12], [0, 1, 2] * 4).rows.tolist() == [
        *range(1, 12)
    ]


def test_a_shorter_context_answers_no_text_that_it_cuts(tiny_folder, tmp_path, monkeypatch):
    fitted(tiny_folder).save(tmp_path / "c.json")
    monkeypatch.setattr("semkernel.models.architecture.context", lambda model: 200)
    result = sk.Classifier.load(tmp_path / "c.json").classify(["joy", "joy " * 300])
    assert np.isnan(result.confidence).tolist() == [False, True]
    assert result.notes[1][0] == "truncated"


def test_the_command_keeps_to_its_columns(cli, tiny_folder):  # noqa: F811
    def classified(*flags, file="in.csv"):
        cli("classify", file, "-c", "c.json", "-o", "out.csv", "--overwrite", *flags)
        return [row["p_joy"] for row in read_csv(Path("out.csv"))]

    write_csv(Path("in.csv"), [["text", "story"], *(row.values() for row in ROWS)])
    write_csv(Path("other.csv"), [["message"], *zip(TEXTS[:12])])
    Path("in.txt").write_text("\n".join(TEXTS[:12]))
    fit = "fit", "in.csv", "-m", tiny_folder, "-l", "joy,fear", "-o", "c.json", "--overwrite"
    text, story = ("--text-column", "text"), ("--text-column", "story")
    cli(*fit, *story)
    assert classified() == classified(file="other.csv") == classified(file="in.txt")
    for flags in text, (*text, *story):
        assert "fitted on 'story'" in cli("classify", "in.csv", "-c", "c.json", *flags, code=1).err
    Path("task.yaml").write_text("columns: story")
    cli(*fit, *text, *story, "--task", "task.yaml")
    assert classified() == classified(*story, *text, "--task", "task.yaml")
    for other in ("in.csv", *story), ("in.txt",):
        assert "fitted on 'text', 'story'" in cli("classify", *other, "-c", "c.json", code=1).err


def test_a_model_that_has_changed_is_refused_until_it_is_fitted_again():
    classifier = fitted(model := copy.deepcopy(tiny.model()))
    model.requires_grad_(False).bfloat16().float()
    classifier.predict(TEXTS[:1])
    model.model.layers[1].mlp.up_proj.weight.mul_(1.05)
    with pytest.raises(sk.InputError, match="the model's weights have changed; fit it again"):
        classifier.predict(TEXTS[:1])
    classifier.fit(TEXTS[:12], class_shares="even")
    np.testing.assert_allclose(classifier.predict_proba(TEXTS), fitted(model).predict_proba(TEXTS))


def test_an_adapter_is_recorded_and_its_folder_loads(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = type(tiny.model()).from_pretrained(tiny_folder).to(tiny.DEVICE)
    classifier = fitted(model := with_lora(copy.deepcopy(base)))
    expected = classifier.predict_proba(TEXTS[:3])
    with model.disable_adapter(), pytest.raises(sk.InputError, match="lost its adapter"):
        classifier.predict(TEXTS[:1])
    classifier.save("c.json")
    for other, message in (None, "lost its adapter"), (with_lora(base, 1), "another one"):
        with pytest.raises(sk.InputError, match=message):
            sk.Classifier.load("c.json", model=other)

    model.save_pretrained("adapter")
    Path("out").mkdir()
    sk.Classifier.load("c.json", model="adapter", dtype="float32").save("out/c.json")
    assert json.loads(Path("out/c.json").read_text())["model"] == "adapter"
    monkeypatch.chdir(tmp_path.parent)
    loaded = sk.Classifier.load(tmp_path / "out/c.json", dtype="float32")
    np.testing.assert_allclose(loaded.predict_proba(TEXTS[:3]), expected, atol=1e-5)


def test_a_file_confirms_a_text_only_to_the_user_who_fitted_it(tiny_folder, tmp_path, monkeypatch):
    texts, files = ["PIN 4821", *TEXTS[:11]], []
    for user in "ab":
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / user))
        fitted(tiny_folder, texts).save(tmp_path / f"{user}.json")
        files.append(saved.read(tmp_path / f"{user}.json").fitted_texts)
    assert not set(files[0].digests) & set(files[1].digests)
    assert files[0].among(texts) is None
    assert files[1].among(["pin 4821.", "PIN 4822"]) == [True, False]
    assert (tmp_path / "b/semkernel/key").stat().st_mode & 0o077 == 0


def test_a_released_files_plain_digests_are_keyed_as_it_opens():
    path = Path(__file__).parents[1] / "released/0fc9a41/classifier-answers.json"
    plain, known = json.loads(path.read_text())["fitted_on"], saved.read(path).fitted_texts
    assert hashlib.sha256(TEXTS[0].encode()).hexdigest()[:12] in plain
    assert not set(plain) & set(known.digests)
    assert known.among([TEXTS[0], "Another"]) == [True, False]
