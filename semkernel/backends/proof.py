"""A GPU kernel proves itself at first use, against the PyTorch backend.

Most GPUs, drivers and releases of Triton have never run our kernels, and a miscompiled one gives
no error. The trial has the caller's weights, shape and alignment, so it runs the very code that the
call will. Its logits are random, since a first call is often a warm-up on zeros.
"""

import torch
from torch import Tensor

from semkernel.backends import pytorch
from semkernel.backends.base import Launcher, Operands, Result, Shape
from semkernel.errors import WrongResultError

_TOLERANCE = 1e-3  # above the contract's: rounding must never turn a sound kernel off
_ROWS_COMPARED = 8
_FAVOURED = 4  # voters that are put on top of each of those, so that somebody votes
_ALIGNMENT = 16  # kernels are specialised on whether addresses and strides are multiples of this


def is_needed(backend: str, shape: Shape) -> bool:
    return shape.device.type == "cuda" and backend != "torch"


def after_proof(launcher: Launcher, shape: Shape) -> Launcher:
    """Wraps a launcher, which then raises `WrongResultError` in place of a wrong result."""
    proven: set[tuple[bool, ...]] = set()

    def launch(logits: Tensor, operands: Operands) -> Result:
        *_, embeddings, embeddings_stride = operands.addresses
        alignment = (
            not logits.data_ptr() % _ALIGNMENT,
            not logits.stride()[0] % _ALIGNMENT,
            not (embeddings | embeddings_stride) % _ALIGNMENT,
        )
        # While a graph is captured, no result can be read.
        is_due = alignment not in proven and not (logits.is_cuda and _is_capturing(logits.device))
        if is_due and _is_proven(launcher, shape, logits, operands):
            proven.add(alignment)
        return launcher(logits, operands)

    return launch


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@torch.no_grad()
def _is_proven(launcher: Launcher, shape: Shape, logits: Tensor, operands: Operands) -> bool:
    """False if the weights are invalid, so that there is nothing to compare with."""
    n_rows = min(shape.batch, _ROWS_COMPARED)
    rows = [(shape.batch - 1) * n // max(1, n_rows - 1) for n in range(n_rows)]
    trial = _trial_logits(shape, logits, operands, rows)
    expected = _table(pytorch.launcher(shape._replace(batch=n_rows))(trial[rows], operands))
    if expected.isnan().any():
        return False
    # Triton's own launcher makes the first call, and ours every later one.
    results = [launcher(trial, operands) for _ in range(2)]
    for which, result in zip(("first", "repeated"), results, strict=True):
        found = _table(result)[rows]
        wrong = ~found.isclose(expected, rtol=1e-5, atol=_TOLERANCE)
        if wrong.any():
            operands.weights.check_values(operands.label_ids)  # the fault may be theirs
            row, column = wrong.nonzero()[0].tolist()
            what = "a probability" if column < shape.n_labels else "a total"
            raise WrongResultError(
                f"on trial, its {which} launch gave {what} of {found[row, column]:.4g} where "
                f"PyTorch gives {expected[row, column]:.4g}; please report this, with the output "
                "of `semkernel doctor`"
            )
    return True


def _trial_logits(shape: Shape, like: Tensor, operands: Operands, rows: list[int]) -> Tensor:
    """Gives `[B, V]`, aligned as `like` is. Rows overlap, so they take about the room of one."""
    offset = like.data_ptr() % _ALIGNMENT // like.element_size()
    stride = _ALIGNMENT + like.stride(0) % _ALIGNMENT
    seeded = torch.Generator().manual_seed(0)
    size = offset + shape.batch * stride + shape.vocab
    values = 2 * torch.randn(size, generator=seeded, dtype=torch.float32, device="cpu")
    n_favoured, top = min(_FAVOURED, shape.k), values.max()
    if shape.is_fused:
        voters = operands.label_ids[:n_favoured, 0].clamp(0, shape.vocab - 1).cpu()
    else:
        voters = operands.weights.log_peak.topk(n_favoured).indices.cpu()
    for row in rows:
        lead = torch.rand(len(voters), generator=seeded, dtype=torch.float32, device="cpu")
        values[offset + row * stride + voters] = top + lead
    return values.to(like).as_strided(like.shape, (stride, 1), offset)


def _table(result: Result) -> Tensor:
    """Gives the probabilities and then any totals, on the CPU."""
    return torch.cat([each for each in result if each is not None], 1).cpu()
