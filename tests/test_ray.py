"""On a real local Ray."""

import contextlib
import os
import signal
import subprocess

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

import semkernel as sk
from semkernel.cli.ray_driver import connected
from semkernel.ray import ClassifierStage
from tests.cli.test_classify import PROGRAM
from tests.conftest import T5
from tests.samples import EXAMPLE_FILE, LABELS, TEXTS, answered_file, read_csv

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("ray")]
COLUMNS = [f"p_{label}" for label in LABELS]


@pytest.mark.usefixtures("quick_compiler")
def test_a_killed_worker_loses_and_doubles_no_row(tmp_path, monkeypatch):
    classifier = sk.Classifier(T5, LABELS).fit(TEXTS[:12])
    classifier.save(tmp_path / "c.json")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))  # so both workers build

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

    with connected("local"):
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


def test_a_local_ray_stays_on_loopback():
    with connected("local"):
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


def test_the_command_line_labels_a_folder(tmp_path):
    (tmp_path / "in").mkdir()
    answered_file(tmp_path / "in" / "a.csv")
    pq.write_table(
        pa.table({"id": ["007"] * 120, "text": TEXTS[::-1] * 2}), tmp_path / "in/b.parquet"
    )
    command = [*PROGRAM, "classify", "--ray", "in", "-o", "out", "-l", ",".join(LABELS), "-m", T5]
    done = subprocess.run(
        [*command, "--workers", "2"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr

    rows = read_csv(tmp_path / "out/a.csv") + pq.read_table(tmp_path / "out/b.parquet").to_pylist()
    expected = sk.Classifier(T5, LABELS).predict_proba([row["text"] for row in rows])
    np.testing.assert_allclose(
        [[float(row[n]) for n in COLUMNS] for row in rows], expected, atol=1e-4
    )
    assert (len(rows), rows[-1]["id"]) == (180, "007")


@pytest.mark.parametrize("format", ["pyarrow", "pandas"])
def test_other_batch_formats(format):
    table = pa.table({"body": ["I am furious"], "prediction": ["mine"]})
    stage = ClassifierStage(T5, LABELS, text_column="body")
    result = pa.table(stage(table if format == "pyarrow" else table.to_pandas())).to_pylist()[0]
    assert (result["prediction"], result["sk_prediction"]) == ("mine", "anger")


def test_a_workers_failure_is_one_line(tmp_path):
    command = [*PROGRAM, "classify", EXAMPLE_FILE, "-l", "a,b", "-m", tmp_path, "--ray"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (1, "", False)
    assert done.stderr.splitlines()[-1].startswith("error: cannot load the model")
