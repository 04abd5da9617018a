"""On a real local Ray."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import time
import warnings
from operator import length_hint
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

import semkernel as sk
from semkernel.cli import ray_driver
from semkernel.cli.labellers import ByLabels
from semkernel.cli.ray_driver import connected, label_in_order
from semkernel.ray import ClassifierStage
from tests.cli.conftest import cli  # noqa: F401
from tests.cli.test_classify import PROGRAM
from tests.models import trained
from tests.samples import EXAMPLE_FILE, LABELS, TEXTS, answered_file, read_csv, write_csv

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]
COLUMNS = [f"p_{label}" for label in LABELS]
NUMBERS = [str(i) for i in range(3000)]


@pytest.fixture(scope="module")
def local_ray():
    with connected("local"):
        yield


@pytest.fixture
def ray_cli(local_ray, cli, monkeypatch):  # noqa: F811
    """Runs `classify --ray` on the Ray that these tests share."""
    monkeypatch.setattr(ray_driver, "connected", contextlib.nullcontext)
    return functools.partial(cli, "classify", "-l", "a,b", "--ray", "--workers", "1")


@pytest.fixture
def echo(local_ray, monkeypatch):
    """Gives the driver's workers a classifier that predicts the text itself, and needs no torch."""

    def use(on_load=lambda: None, on_texts=lambda texts: None):
        def classify(texts, **_):
            if texts:
                on_texts(texts)
            return SimpleNamespace(records=lambda: [[t, 1.0, 1.0, 1.0, 0.0, None] for t in texts])

        def load():
            on_load()
            return SimpleNamespace(classify=classify)

        use.labeller = ByLabels(load, ["a", "b"])
        monkeypatch.setattr("semkernel.cli.setup.Setup.labeller", lambda _: use.labeller)

    return use


def predictions(blocks):
    return [record[0] for block in blocks for record in block]


def test_the_driver_reads_a_bounded_distance_ahead(echo):
    echo()
    texts = [*NUMBERS, "half an emoji: \ud83d"]
    unread, found, leads = iter(texts), [], []
    for block in label_in_order(unread, echo.labeller, 1):
        leads.append(len(texts) - length_hint(unread) - len(found))
        found += predictions([block])
    assert found == texts
    assert max(leads) == 4 * 128


def test_rows_keep_their_order_past_a_slow_and_a_killed_worker(echo, tmp_path, capfd):
    def on_texts(texts):
        while "0" in texts and not (tmp_path / "overtaken").exists():
            time.sleep(0.01)
        if "200" in texts and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if "400" in texts:
            (tmp_path / "overtaken").touch()

    echo(lambda: (tmp_path / f"loaded-{os.getpid()}").touch(exist_ok=False), on_texts)
    assert predictions(label_in_order(NUMBERS, echo.labeller, 2)) == NUMBERS
    assert len(list(tmp_path.glob("loaded-*"))) == 3
    assert capfd.readouterr().out == ""  # Ray announces the death, and this may be a pipe of rows


@pytest.fixture
def ctrl_c_works():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's is off
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("ctrl_c_works")
def test_a_run_resumes_after_ctrl_c_and_after_a_worker_that_keeps_dying(echo, ray_cli, tmp_path):
    write_csv(tmp_path / "in.csv", [["text"], *zip(NUMBERS)])
    command, driver = ["in.csv", "-o", "out.csv", "--resume"], os.getpid()

    def interrupt(texts):
        if "300" in texts:
            while (tmp_path / "out.csv.partial").read_text().count("\n") <= 256:
                time.sleep(0.01)
            os.kill(driver, signal.SIGINT)
            signal.pause()  # the driver must not wait for this block

    echo(on_texts=interrupt)
    assert "add --resume to go on" in ray_cli(*command, code=130).err

    echo(on_texts=lambda texts: "1300" in texts and os.kill(os.getpid(), signal.SIGKILL))
    errors = ray_cli(*command, code=1).err
    assert "Resuming after 256 of 3,000 rows" in errors
    assert "error: a Ray worker failed: it died 3 times on the same rows" in errors
    assert not (tmp_path / "out.csv").exists()

    echo()
    assert "Resuming after 1,280 of 3,000 rows" in ray_cli(*command).err
    assert [row["prediction"] for row in read_csv(tmp_path / "out.csv")] == NUMBERS


def test_an_input_that_fails_part_way_is_not_taken_for_its_end(echo):
    def texts():
        yield from NUMBERS[:1000]
        raise OSError("the disk has gone")

    echo()
    found = []
    with pytest.raises(OSError, match=r"^the disk has gone$"):
        found.extend(label_in_order(texts(), echo.labeller, 1))
    assert predictions(found) == NUMBERS[:512]


@pytest.mark.usefixtures("local_ray")
def test_too_many_workers_are_refused():
    with pytest.raises(ValueError, match="9999 workers asked for, but the cluster has room for"):
        next(label_in_order(NUMBERS, None, 9999))


def test_a_worker_that_keeps_dying_as_it_loads_ends_the_run(echo):
    echo(on_load=lambda: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(ChildProcessError, match="died 3 times while loading"):
        list(label_in_order(NUMBERS, echo.labeller, 1))


@pytest.mark.parametrize(
    ("raised", "seen", "message"),
    [
        (sk.ServerError, ChildProcessError, "a Ray worker failed: oops"),
        (TypeError, RuntimeError, "an internal error in a Ray worker"),
    ],
)
def test_a_workers_error_names_its_cause(echo, raised, seen, message):
    def fail(texts):
        raise raised("oops")

    echo(on_texts=fail)
    with pytest.raises(seen) as caught:
        list(label_in_order(NUMBERS, echo.labeller, 1))
    assert (caught.type, str(caught.value)) == (seen, message)
    assert "oops" in str(caught.value.__cause__ or caught.value)


def test_a_workers_warning_reaches_the_user(echo):
    echo(on_texts=lambda texts: warnings.warn("careful", sk.SemkernelWarning, stacklevel=1))
    with pytest.warns(sk.SemkernelWarning, match="careful"):
        list(label_in_order(NUMBERS[:2], echo.labeller, 1))


@pytest.mark.usefixtures("local_ray")
def test_a_killed_worker_loses_and_doubles_no_row(tiny_folder, tmp_path):
    classifier = sk.Classifier(tiny_folder, LABELS).fit(TEXTS[:12])
    classifier.save(tmp_path / "c.json")

    class DiesOnce(ClassifierStage):
        def __init__(self, **options):
            super().__init__(**options)
            assert self.classifier.backend_in_use() == "cpu"
            (tmp_path / f"loaded-{os.getpid()}").touch(exist_ok=False)

        def __call__(self, batch):
            if 30 in batch["id"] and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch)

    rows = [{"id": i, "text": text} for i, text in enumerate([*TEXTS, None])]
    labelled = ray.data.from_items(rows, override_num_blocks=10).map_batches(
        DiesOnce,
        fn_constructor_kwargs={"saved": tmp_path / "c.json"},
        compute=ray.data.ActorPoolStrategy(size=2),
        num_cpus=0.5,
    )
    *found, empty = sorted(labelled.take_all(), key=lambda row: row["id"])
    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("loaded-*"))) >= 2
    assert [row["id"] for row in found] == list(range(60))
    assert (empty["prediction"], empty["prediction_note"]) == (None, "empty text")
    probs = [[row[name] for name in COLUMNS] for row in found]
    np.testing.assert_allclose(probs, classifier.predict_proba(TEXTS), atol=1e-4)


@pytest.mark.parametrize("asked", [{"template": "{b}, {a}:"}, {"columns": ["b", "a"]}])
def test_a_stage_takes_records(tiny_folder, asked):
    stage, batch = (
        ClassifierStage(tiny_folder, LABELS, **asked),
        {"a": ["x"], "b": ["y"], "id": [1]},
    )
    expected = stage.classifier.predict_proba([{"a": "x", "b": "y"}])[0]
    np.testing.assert_allclose([stage(batch)[name][0] for name in COLUMNS], expected, atol=1e-5)


@pytest.mark.usefixtures("local_ray")
def test_a_local_ray_stays_on_loopback():
    assert ray.data.range(2).count() == 2
    addresses, commands = set(), []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets = process.net_connections("tcp")
            addresses |= {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
            commands += process.cmdline()
    assert {address.removeprefix("::ffff:") for address in addresses} - {"::1"} == {"127.0.0.1"}
    # The API server is what queries cloud metadata addresses.
    programs = {os.path.basename(word) for word in commands}
    assert programs & {"raylet", "dashboard.py"} == {"raylet"}


def test_the_command_line_labels_a_folder(tiny_folder, tmp_path):
    (tmp_path / "in").mkdir()
    answered_file(tmp_path / "in" / "a.csv")
    (tmp_path / "in/b.jsonl").write_text('{"text": "Before"}\n{"text": broken\n{"text": "After"}\n')
    pq.write_table(
        pa.table({"id": ["007"] * 120, "text": TEXTS[::-1] * 2}), tmp_path / "in/c.parquet"
    )
    command = [*PROGRAM, "classify", "--ray", "in", "-o", "out", "-l", ",".join(LABELS)]
    done = subprocess.run(
        [*command, "-m", tiny_folder], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr

    before, broken, after = map(json.loads, (tmp_path / "out/b.jsonl").read_text().splitlines())
    assert (broken["prediction"], broken["prediction_note"][:10]) == (None, "unreadable")
    rows = [*read_csv(tmp_path / "out/a.csv"), before, after]
    rows += pq.read_table(tmp_path / "out/c.parquet").to_pylist()
    expected = sk.Classifier(tiny_folder, LABELS).predict_proba([row["text"] for row in rows])
    np.testing.assert_allclose(
        [[float(row[n]) for n in COLUMNS] for row in rows], expected, atol=1e-4
    )
    assert np.abs(np.diff(expected, axis=0)).max(axis=1).min() > 2e-4  # so a shifted row would show
    assert (len(rows), rows[-1]["id"]) == (182, "007")


@pytest.mark.parametrize("format", ["pyarrow", "pandas"])
def test_other_batch_formats(tiny_folder, format):
    table = pa.table({"body": ["I am furious"], "prediction": ["mine"]})
    stage = ClassifierStage(tiny_folder, LABELS, text_column="body")
    result = pa.table(stage(table if format == "pyarrow" else table.to_pandas())).to_pylist()[0]
    [expected] = stage.classifier.predict(["I am furious"])
    assert (result["prediction"], result["sk_prediction"]) == ("mine", expected)


@pytest.mark.filterwarnings("ignore:the model put only")
def test_questions_are_asked_as_in_one_process(ray_cli, cli, tiny_folder):  # noqa: F811
    command = "classify", EXAMPLE_FILE, "--task", EXAMPLE_FILE.with_name("triage.yaml")
    command += "--text-column", "text", "-m", tiny_folder
    cli(*command, "-o", "here.csv")
    cli(*command, "-o", "there.csv", "--ray", "--workers", "1")
    pd.testing.assert_frame_equal(pd.read_csv("there.csv"), pd.read_csv("here.csv"), atol=1e-4)


def test_a_failure_to_load_is_one_line(ray_cli, tmp_path):
    done = ray_cli(EXAMPLE_FILE, "-m", tmp_path, code=1)
    assert (done.out, "Traceback" in done.err) == ("", False)
    assert done.err.splitlines()[-1].startswith("error: cannot load the model")


def test_a_trained_classifier_runs_on_ray_with_its_own_labels(ray_cli, tmp_path):
    command = ["classify", EXAMPLE_FILE, "-m", trained.saved(tmp_path / "model")]
    run, stage = ray_cli.func, ClassifierStage(tmp_path / "model")
    run(*command, "-o", "out.csv", "--ray", "--workers", "1")
    rows = read_csv(tmp_path / "out.csv")
    expected = stage({"text": [row["text"] for row in rows]})
    assert [float(row["p_joy"]) for row in rows] == pytest.approx(expected["p_joy"], abs=1e-4)
