"""The memory that preparing takes."""

import torch

import semkernel as sk
from benchmarks.memory import peak_extra_bytes


def preparation_bytes(vocab: int = 262_144, dim: int = 2048, n_labels: int = 1000) -> int | None:
    """Tokens come in clusters of 64, so each label has that many neighbours at tau 0.8."""
    embeddings = torch.randn(vocab // 64, 64, dim).mul_(0.3).add_(torch.randn(vocab // 64, 1, dim))
    ids = list(range(0, 64 * n_labels, 64))
    return peak_extra_bytes(lambda: sk.SemanticSoftmax(embeddings.flatten(0, 1), ids, tau=0.8))


if __name__ == "__main__":
    if (extra := preparation_bytes()) is None:
        print("peak memory cannot be measured on this system")
    else:
        print(f"preparing 1,000 labels takes {extra / 1e6:.0f} MB")
