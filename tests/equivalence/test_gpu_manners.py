"""What only a GPU can show."""

import pytest
import torch

from tests.equivalence.oracle import assert_close, assert_matches_reference, related_embeddings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
VOCAB = 32_000


@pytest.fixture(params=[1.0, 2.0], ids="temperature={}".format)
def case(op, request):
    if op.target.device != "cuda":
        pytest.skip("a CPU backend")
    embeddings, ids = related_embeddings(VOCAB, 64).cuda(), torch.tensor([5, 6, 7]).cuda()
    options = {"tau": 0.3, "temperature": request.param}
    call = op.bind(embeddings, ids, **options)
    call(torch.randn(4, VOCAB, device="cuda"))
    return call, lambda probs, z: assert_matches_reference(probs, z, embeddings, ids, **options)


def test_cuda_graph_replays_on_new_logits(case):
    call, check = case
    logits, graph = torch.randn(4, VOCAB, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        probs = call(logits)
    for _ in range(3):
        logits.normal_()
        graph.replay()
        check(probs, logits)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_host_synchronisation(case):
    call, check = case
    logits = torch.randn(4, VOCAB, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        probs = call(logits)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    check(probs, logits)


def test_streams_wait_for_their_own_work_and_share_no_scratch(case):
    call, check = case
    results, streams = [], [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()
    for stream in streams * 3:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(5_000_000)  # a kernel on another stream would read too early
            logits = torch.randn(4, VOCAB, device="cuda")
            results.append((call(logits), logits))
    torch.cuda.synchronize()
    for probs, logits in results:
        check(probs, logits)


def test_more_rows_than_65535_and_more_logits_than_two_to_the_31(op, case):
    if op.target.backend == "torch":
        pytest.skip("it has no grid")
    call, check = case
    rows = torch.randn(7, VOCAB, device="cuda").bfloat16()
    probs = call(rows.repeat(10_000, 1))
    check(probs[-7:], rows)
    assert_close(probs, probs[-7:].repeat(10_000, 1))


def test_a_thousand_runs_give_the_same_bits(case):
    call, _ = case
    logits = torch.randn(300, VOCAB, device="cuda").bfloat16()
    runs = torch.stack([call(logits) for _ in range(1000)])
    assert (runs == runs[0]).all()


def test_tf32_setting_does_not_reach_the_result(case):
    call, _ = case
    logits = torch.randn(4, VOCAB, device="cuda")
    expected = call(logits)
    torch.set_float32_matmul_precision("medium")
    try:
        assert torch.equal(call(logits), expected)
    finally:
        torch.set_float32_matmul_precision("highest")
