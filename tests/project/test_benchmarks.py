"""The benchmarks' logic at tiny sizes. No timing is asserted."""

import copy
import json
import re
import sys

import pytest
import torch

import semkernel as sk
from benchmarks import gpu_check, machine, ratio
from benchmarks.gpu_check import Stage
from benchmarks.kernel import cases, contenders
from benchmarks.paper import cache
from benchmarks.training.unpadded import unpad
from tests.generation import tiny
from tests.training.tiny import ROWS, make_trainer


@pytest.mark.slow
def test_gpu_check_runs_its_stages_and_writes_one_file(tmp_path):
    assert gpu_check.main(["--dry-run", "--output", str(tmp_path / "check.json")]) == 0
    results = json.loads((tmp_path / "check.json").read_text())
    assert results["device"] == "cpu"
    assert {stage["status"] for stage in results["stages"].values()} == {"passed"}
    assert {"naive", "prepared cpu", "fused cpu"} <= results["benchmark"]["cases"][0]["us"].keys()
    assert {"generate", "Classifier", "Judge, two questions"} <= results["rows a second"].keys()


def test_a_failing_stage_does_not_stop_the_others():
    def python(code, seconds=60):
        return Stage(code, [sys.executable, "-c", code], seconds)

    first = [python("exit(1)"), python("import time; time.sleep(99)", 0.5)]
    outcomes = gpu_check.run_groups([first, [Stage("absent", ["absent"], 1), python("pass")]], 60)
    statuses = [outcome["status"] for outcome in outcomes.values()]
    assert statuses == ["failed", "timed out", "skipped", "passed"]


@pytest.mark.parametrize("name", ["naive", "prepared cpu"])
def test_a_contender_that_disagrees_is_not_timed(name):
    case = cases.SUITES["tiny"][0]
    inputs = cases.make_inputs(case, "cpu")
    built = contenders.build(case, inputs)
    skewed = built | {name: lambda z: built[name](z * 1.1)}
    with pytest.raises(AssertionError, match=f"{name} disagrees"):
        contenders.check_agreement(inputs.pool[0], case, skewed, [name])


@pytest.mark.parametrize("options", [["--dtype=bfloat16"], ["--dense"]], ids=str)
def test_one_shapes_ratio_is_printed_and_no_result_is_touched(options, capsys):
    before = {path: path.stat().st_mtime_ns for path in machine.RESULTS.iterdir()}
    ratio.main(["--batch=3", "--vocab=1001", "--dim=8", "--seconds=0", *options])
    assert re.search(r"vocab 1001.*\d+× faster than plain PyTorch", capsys.readouterr().out, re.S)
    assert before == {path: path.stat().st_mtime_ns for path in machine.RESULTS.iterdir()}


def test_the_unpadded_bert_has_the_models_loss_and_gradients(tmp_path):
    model = make_trainer(tmp_path, dropout=0).model.double()
    ids = torch.stack([row["input_ids"] for row in ROWS[:6]])
    batch = {"input_ids": ids.clamp(min=1), "attention_mask": torch.ones(6, 6).tril()}
    batch["labels"] = torch.arange(6) % 3
    unpad(unpadded := copy.deepcopy(model), set(batch["input_ids"].flatten().tolist()))
    for each in (model, unpadded):
        each(**batch).loss.backward()
    expected, found = ({n: p.grad for n, p in m.named_parameters()} for m in (model, unpadded))
    words = "bert.embeddings.word_embeddings.weight"
    expected[words] = expected[words][unpadded.vocabulary]
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-5)


def test_the_unpadded_berts_dropout_keeps_its_share(tmp_path):
    unpad(model := make_trainer(tmp_path, dropout=0.25).model.train(), {0})
    dropped = model.dropout(torch.ones(99_999))
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert dropped.mean() == pytest.approx(1, abs=0.01)


@pytest.mark.filterwarnings("ignore:the model put only")
def test_cached_evidence_gives_the_models_probabilities(tmp_path):
    labels, tokenizer = [*tiny.TANGLED, *(f"joy {n}" for n in range(6))], tiny.tokenizer()
    expected = sk.Classifier(tiny.model(), labels, tokenizer=tokenizer).predict_proba(tiny.TEXTS)
    for _ in range(2):
        kept = cache.classifier(tiny.model(), labels, tmp_path, tokenizer=tokenizer)
        assert kept.predict_proba(tiny.TEXTS) == pytest.approx(expected, abs=1e-5)
        assert any(tmp_path.iterdir())
