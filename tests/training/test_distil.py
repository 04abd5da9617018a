import enum
import json
import random
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import transformers

import semkernel as sk
from semkernel._utils import splits
from semkernel.classifier.fitted_texts import trained_on
from semkernel.training import teaching
from tests.cli.conftest import cli  # noqa: F401
from tests.models import trained
from tests.samples import LABELS, read_csv, write_csv

pytestmark = pytest.mark.filterwarnings("ignore:the model put only")
ROWS = [(f"{word} {n}", word) for n in range(40) for word in LABELS]
TEXTS, ANSWERS = map(list, zip(*ROWS, strict=True))
NEW = [f"{word} 77" for word in LABELS]
QUICK = {"epochs": 0.1}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return trained.encoder(tmp_path_factory.mktemp("base"))


@pytest.fixture
def distil(base, tmp_path):
    def run(teacher, texts=TEXTS, **options):
        options = {"student": base, "learning_rate": 0.01, "epochs": 15} | options
        report = sk.distil(teacher, texts, tmp_path / "student", **options)
        return report, sk.Classifier(tmp_path / "student")

    return run


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """A teacher that gives the word in a text 0.8, and the others 0.1."""
    teacher = sk.Classifier(trained.saved(tmp_path_factory.mktemp("teacher")), batch_size=16)
    classify = teacher.classify

    def by_word(texts, **options):
        result = classify(texts, **options)
        is_there = np.array([[word in text for word in LABELS] for text in texts])
        result.probs[:] = 0.1 + 0.7 * is_there
        teacher.asked += texts
        return result

    teacher.classify, teacher.asked = by_word, []
    return teacher


def test_the_student_learns_the_teachers_doubts_and_is_an_ordinary_model(distil, reader, tmp_path):
    report, student = distil(reader, [*TEXTS, *TEXTS, None, " "])
    assert student.predict_proba(NEW) == pytest.approx(0.1 + 0.7 * np.eye(3), abs=0.08)
    assert (report.n_texts, report.n_answers, report.n_held_out) == (96, 0, 24)
    assert (report.agreement, report.without_example) == (1, [])
    assert report.distance < 0.08
    assert f"{report.student_speed / report.teacher_speed:.1f} times as fast" in str(report)
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "student"))
    scores = [each["score"] for each in pipeline(NEW)]
    assert scores == pytest.approx(student.classify(NEW).confidence, abs=1e-5)
    assert [path.name for path in tmp_path.iterdir()] == ["student"]
    assert len({path.stat().st_mode for path in (tmp_path / "student").iterdir()}) == 1


def test_the_report_shows_a_student_that_has_learnt_nothing(distil, reader):
    report, _ = distil(reader, learning_rate=1e-9, **QUICK)
    assert report.agreement < 0.7
    assert report.distance > 0.3


def test_answers_overrule_the_teacher_whatever_the_sample(distil, reader):
    answers = ["anger" if answer == "fear" else None for answer in ANSWERS]
    reader.asked.clear()
    report, student = distil(reader, answers=answers, sample=90)
    assert student.predict(NEW).tolist() == ["joy", "anger", "anger"]
    assert report.without_example == ["fear"]
    assert report.n_answers + len({text for text in reader.asked if "fear" in text}) == 40


@pytest.mark.parametrize(("n_answers", "learnt"), [(10, (88, 8)), (100, (16, 80))])
def test_the_teacher_teaches_however_many_answers_there_are(distil, reader, n_answers, learnt):
    report, _ = distil(reader, answers=ANSWERS[:n_answers] + [None] * (120 - n_answers), **QUICK)
    assert (report.n_texts - report.n_answers, report.n_answers) == learnt


@pytest.mark.parametrize("place", ["teacher", "training"])
def test_an_interrupted_run_loses_none_of_the_teachers_work(distil, reader, place, tmp_path):
    def stop(_):
        if place == "training" or len(reader.asked) >= 48:
            raise KeyboardInterrupt

    reader.asked.clear()
    with pytest.raises(KeyboardInterrupt):
        distil(reader, **{"progress" if place == "teacher" else "training_progress": stop})
    done, kept = set(reader.asked), (tmp_path / "student.partial").read_text()
    assert len(done) == (48 if place == "teacher" else 120)
    assert not [text for text in done if text in kept]
    other = sk.Classifier(trained.model(), tokenizer=trained.tokenizer())
    for teacher, options, message in [
        (reader, {}, "--resume goes on"),
        (reader, {"resume": True, "texts": [f"a {text}" for text in TEXTS]}, "other texts"),
        (other, {"resume": True}, "answers differently"),
    ]:
        with pytest.raises(sk.InputError, match=message):
            distil(teacher, **options)
    assert (tmp_path / "student.partial").read_text() == kept

    reader.asked.clear()
    with mock.patch("semkernel.training.distillation._speed", return_value=1):
        _, student = distil(reader, [*NEW, *TEXTS[::-1]], resume=True)
    assert {*reader.asked} - done == {*NEW, *TEXTS} - done
    assert len({*reader.asked} & done) <= 16  # a check of the teacher
    assert student.predict(NEW).tolist() == LABELS
    with pytest.raises(sk.InputError, match="not empty"):
        distil(reader, resume=True)


def test_it_keeps_the_labels_the_other_class_and_the_columns(distil, tiny_folder):
    mood = enum.IntEnum("Mood", ["joy", "fear"])
    template = "{subject}\n{text}"
    teacher = sk.Classifier(tiny_folder, [*mood], other=0.5, template=template, columns=["body"])
    records = [{"id": 1, "body": text, "subject": "Hello"} for text in TEXTS[:30]]
    _, student = distil(teacher, records, **QUICK)
    assert student.classes_.tolist() == [mood.joy, mood.fear, 0.5]
    assert [str(student.classes_[0]), student.definition.other] == ["joy", "0.5"]
    assert student.prompt(records[0]) == "subject: Hello\nbody: joy 0"
    with pytest.raises(sk.InputError, match="records with subject, body"):
        student.predict(["joy"])
    with pytest.raises(sk.InputError, match="records with subject, body"):
        student.fit(TEXTS)
    with pytest.raises(sk.InputError, match="trained on subject, body, and not on body"):
        sk.Classifier(student.definition.model, columns=["body"])


def test_several_labels_to_a_text(distil, tiny_folder):
    teacher = sk.Classifier(tiny_folder, LABELS, multi_label=True)
    answers = [[] if answer == "fear" else [answer, "fear"] for answer in ANSWERS]
    _, student = distil(teacher, answers=answers)
    assert student.predict(NEW).tolist() == [["joy", "fear"], ["anger", "fear"], []]


def test_rows_that_it_was_trained_on_prove_nothing_of_it(distil, reader):
    _, student = distil(reader, answers=ANSWERS)
    texts = [*TEXTS, *(f"{word} {n}" for n in range(40, 50) for word in LABELS)]
    answers = [text.split()[0] for text in texts]
    with pytest.warns(sk.SemkernelWarning, match="learnt from 96 of these 150 rows"):
        assert student.fit(texts, answers).fit_report.n_texts == 54
    # 75 rows without a mistake would show 5%, and the 27 or so new ones among them do not.
    with pytest.warns(sk.SemkernelWarning, match="learnt from 96|No row gets"):
        assert student.fit(texts, answers, max_error=0.05).error_bound.min_confidence is None


def test_nor_do_rows_whose_answers_its_teacher_learnt(distil, reader):
    teacher = sk.Classifier(reader.definition.model).fit(TEXTS[:30], ANSWERS[:30], check=False)
    _, student = distil(teacher, TEXTS[30:], **QUICK)
    with pytest.raises(sk.InputError, match="learnt from 30 of these 30 rows"):
        student.fit(TEXTS[:30], ANSWERS[:30], max_error=0.1)


def test_memorised_rows_are_only_in_the_random_half():
    y, texts, is_new = np.arange(200) % 2, np.arange(200).astype(str), np.arange(200) % 3 > 0
    halves = splits.halves(y, texts, is_new)
    assert is_new[halves.fit].all()
    assert is_new[halves.new].all()
    assert (halves.held == splits.halves(y, texts).held).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"texts": TEXTS[:19] * 2}, "at least 20 different texts, got 19"),
        ({"answers": ["envy"] * 120}, "'envy' is not one of the labels"),
        ({"answers": ["joy"]}, "120 texts but 1 answers"),
        ({"student": "."}, "cannot load"),
        ({"epochs": 0}, "must be positive"),
    ],
)
def test_a_mistake_is_found_before_the_teacher_works(distil, reader, options, message, tmp_path):
    reader.asked.clear()
    with pytest.raises(sk.InputError, match=message):
        distil(reader, **options)
    assert (reader.asked, list(tmp_path.iterdir())) == ([], [])


def test_a_diverged_student_is_not_saved_and_the_teachers_work_stays(distil, reader, tmp_path):
    with pytest.raises(sk.InputError, match="diverged"):
        distil(reader, learning_rate=1e30, epochs=2)
    assert [path.name for path in tmp_path.iterdir()] == ["student.partial"]


def test_the_sample_is_even_has_no_copies_and_holds_the_stock_messages():
    texts = [*map(str, range(200)), *["Hello", "hello!"] * 50]
    random.Random(0).shuffle(texts)
    drawn = [teaching.sampled(iter(texts), 20, seed) for seed in range(200)]
    assert all(len(set(map(splits.group_of, each))) == 20 for each in drawn)
    counts = Counter(splits.group_of(text) for each in drawn for text in each)
    assert counts.pop("hello") == 200
    assert (len(counts), max(counts.values()) < 40) == (200, True)
    assert teaching.sampled(texts, 50, 0)[:20] == drawn[0]


def test_the_command_from_a_file_with_some_answers_to_a_classified_file(cli, base, tiny_folder):  # noqa: F811
    rows = [[text, answer * (n < 90), n] for n, (text, answer) in enumerate(ROWS)]
    write_csv(Path("in.csv"), [["Utterance", "label", "id"], *rows])
    write_csv(Path("more.csv"), [["Utterance", "label"], ["fear 99", "none"], ["joy 99", ""]])
    command = ["distil", "in.csv", "-m", tiny_folder, "-l", ",".join(LABELS), "--other", "none"]
    command += ["--text-column", "utterance", "--student", base, "-o", "out/student"]
    command += ["--answers", "more.csv", "--epochs", "15", "--learning-rate", "0.01"]
    with mock.patch("semkernel.training.student.train", side_effect=KeyboardInterrupt):
        assert "add --resume" in cli(*command, code=130).err
    said = cli(*command, "--resume").err
    assert "90 of 120 rows of in.csv have an answer" in said
    assert "Trained on 97 texts, 73 of them with answers" in said

    cli("classify", "in.csv", "-m", "out/student", "-o", "out.csv")
    found = read_csv(Path("out.csv"))
    assert [row["prediction"] for row in found[:90]] == ANSWERS[:90]
    assert "p_none" in found[0]
    learnt = sorted(trained_on("out/student", TEXTS[:90]))
    write_csv(Path("seen.csv"), [["Utterance", "label"], *(ROWS[row] for row in learnt)])
    assert "trained on these rows" in cli("evaluate", "seen.csv", "-m", "out/student", code=1).err
    said = cli("fit", "seen.csv", "-m", "out/student", "--max-error", "0.1", "-o", "c.json", code=1)
    assert f"learnt from {len(learnt)} of these {len(learnt)} rows" in said.err
    assert "joy 1" not in json.dumps(
        [p.read_text() for p in Path("out/student").glob("[ct]*n.json")]
    )
