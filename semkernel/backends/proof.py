"""A GPU kernel proves itself at first use, against the PyTorch backend.

Most GPUs, drivers and releases of Triton have never run our kernels, and a miscompiled one gives
no error. The trial has the caller's weights, shape and alignment, so it runs the very code that the
call will. Its logits are random, since a first call is often a warm-up on zeros.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from semkernel.backends import pytorch
from semkernel.backends.base import Backend, Launcher, Operands, Result, Shape
from semkernel.errors import WrongResultError

_TOLERANCE = 1e-3  # above the contract's: rounding must never turn a sound kernel off
_ROWS_COMPARED = 8
_ALIGNMENT = 16  # kernels are specialised on whether addresses and strides are multiples of this

_proven: set[Hashable] = set()


def is_needed(backend: str, shape: Shape) -> bool:
    return shape.device.type == "cuda" and backend != "torch"


def launcher(name: str, backend: Backend, shape: Shape) -> Launcher:
    """Gives the backend's launcher. On a GPU it raises `WrongResultError` if it fails its trial."""
    inner = backend.launcher(shape)
    if not is_needed(name, shape):
        return inner
    # Another table, tau or temperature runs the same code, unless this one leaves some out.
    code = name, shape._replace(stored_tiles=0, tau=0, temperature=1)
    exercised, alignments = (shape.stored_tiles > 1, shape.temperature != 1), set()

    def launch(logits: Tensor, operands: Operands) -> Result:
        alignment = (
            not logits.data_ptr() % _ALIGNMENT,
            not logits.stride()[0] % _ALIGNMENT,
            not (operands.addresses[-2] | operands.addresses[-1]) % _ALIGNMENT,
        )
        if alignment not in alignments:
            key = code, exercised, alignment
            if key in _proven or _passes_trial(backend, shape, logits, operands):
                _proven.add(key)
                alignments.add(alignment)
        return inner(logits, operands)

    return launch


@torch.no_grad()
def _passes_trial(backend: Backend, shape: Shape, logits: Tensor, operands: Operands) -> bool:
    """Compares the kernel with PyTorch on random logits, and raises if they differ.

    It gives False if nothing can be compared: while a graph is captured, or with invalid labels.
    """
    if logits.is_cuda:
        with torch.cuda.device(logits.device):
            if torch.cuda.is_current_stream_capturing():
                return False
    if shape.is_fused:  # or hardly any dot product would count
        shape = shape._replace(tau=0.0)
        operands = operands._replace(weights=operands.weights._replace(tau=0.0))
    n_rows = min(shape.batch, _ROWS_COMPARED)
    rows = [(shape.batch - 1) * n // max(1, n_rows - 1) for n in range(n_rows)]
    trial = _trial_logits(shape, logits, operands, rows)
    expected = _expected(shape._replace(batch=n_rows), trial[rows], operands)
    if expected.isnan().any():
        return False
    launch = backend.launcher(shape)
    for which in "first", "repeated":  # Triton's own launcher makes the first call, and then ours
        found = _table(launch(trial, operands), rows)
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
    """Gives `[B, V]`, aligned as `like` is. To save memory, all but these `rows` overlap."""
    offset = like.data_ptr() % _ALIGNMENT // like.element_size()
    apart = rows[1] if len(rows) > 1 else 1
    stride = (shape.vocab // apart // _ALIGNMENT + 1) * _ALIGNMENT + like.stride(0) % _ALIGNMENT
    seeded = torch.Generator().manual_seed(0)
    values = torch.empty(
        offset + rows[-1] * stride + shape.vocab, dtype=torch.float32, device="cpu"
    )
    values.uniform_(-8, 0, generator=seeded)
    if shape.is_fused:
        voters = operands.label_ids[-1, :1].clamp(0, shape.vocab - 1).cpu()
    else:
        voters = (operands.weights.log_peak > -torch.inf).nonzero()[:, 0].cpu()
    for row in rows:  # voters lead, and more of them than there is room for
        some = voters[torch.randperm(len(voters), generator=seeded, device="cpu")[: 2 * shape.k]]
        values[offset + row * stride + some] = values.new_empty(len(some)).uniform_(
            generator=seeded
        )
    return values.to(like).as_strided(like.shape, (stride, 1), offset)


def _expected(shape: Shape, logits: Tensor, operands: Operands) -> Tensor:
    solve = pytorch.launcher(shape)
    try:
        return _table(solve(logits, operands))
    except torch.OutOfMemoryError:  # it needs far more than a kernel does
        parts = (each.cpu() if isinstance(each, Tensor) else each for each in operands.weights)
        on_cpu = Operands(operands.weights._make(parts), operands.label_ids.cpu(), ())
    return _table(solve(logits.cpu(), on_cpu))


def _table(result: Result, rows: list[int] | slice = slice(None)) -> Tensor:
    """Gives the probabilities and then any totals, on the CPU."""
    return torch.cat([each[rows] for each in result if each is not None], 1).cpu()
