"""How much faster than plain PyTorch the kernel is at one shape. It writes no file."""

import argparse
import statistics
import time
from dataclasses import replace

import torch

import semkernel as sk
from benchmarks import machine
from benchmarks.kernel import contenders
from benchmarks.kernel.arena import Arena
from benchmarks.kernel.cases import DENSE, Case
from benchmarks.timing import in_turns

_SIZES = ("batch", "vocab", "dim", "k", "labels")
_SLOW = ("naive", "best PyTorch", "topk")
_TURNS_FOR_EACH_OF_THEIRS = 10


def microseconds(arena: Arena, mode: str, seconds: float) -> dict[str, float]:
    """Gives each contender's median. They take turns, and the quick ones take more."""
    rounds = {name: arena.round_of(name, mode) for name in arena.contenders}
    quick = [name for name in rounds if name not in _SLOW]
    times: dict[str, list[float]] = {name: [] for name in rounds}
    end = time.monotonic() + seconds
    while time.monotonic() < end or not times["naive"]:
        for name in [*_SLOW, *quick * _TURNS_FOR_EACH_OF_THEIRS]:
            times[name].append(1e6 * rounds[name].run() / rounds[name].n_calls)
    found = {name: statistics.median(each) for name, each in times.items()}
    floor = min(found.pop("sum"), found.pop("amax"))
    return found | {"floor": floor}


def preparing(arena: Arena) -> float:
    """Gives the time to prepare the labels, over that of their product with the head."""
    embeddings, ids = arena.inputs.embeddings, arena.inputs.label_ids
    wide = embeddings.float()
    entered = {
        "product": lambda _: wide @ wide[ids].T,
        "preparing": lambda _: sk.SemanticSoftmax(embeddings, ids),
    }
    product, ours = in_turns(entered, range(8)).values()
    return ours / product


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ratio", description=__doc__)
    for name in _SIZES:
        parser.add_argument(f"--{name}", type=int, help=f"default: {getattr(Case, name):,}")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    about = f"the default method's shape: a dense table, k {DENSE.k} and {DENSE.labels} labels"
    parser.add_argument("--dense", action="store_true", help=about)
    parser.add_argument("--device", choices=contenders.BACKENDS)
    parser.add_argument("--seconds", type=float, default=15, help="of timing")
    options = parser.parse_args(arguments)
    sizes = {name: size for name in _SIZES if (size := getattr(options, name)) is not None}
    case = replace(DENSE if options.dense else Case(), dtype=options.dtype, **sizes)
    if min(sizes.values(), default=1) < 1 or max(case.k + 1, case.labels) > case.vocab:
        parser.error("sizes must be positive, with k below the vocabulary and no more labels")
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")

    ours = [f"{form} auto" for form in contenders.forms(case)]
    arena, mode = Arena(case, device, [*_SLOW, *ours, "sum", "amax"]), contenders.modes("", device)
    times = microseconds(arena, mode[0], options.seconds)
    naive, floor = times["naive"], times["floor"]
    rows = [
        [name.removesuffix(" auto"), f"{us:,.1f}", f"{naive / us:.1f}×", f"{us / floor:.2f}"]
        for name, us in times.items()
    ]
    shape = ", ".join(f"{name} {getattr(case, name)}" for name in (*_SIZES, "dtype", "table"))
    print(f"{machine.describe(device)['hardware']}, {mode[0]}: {shape}\n")
    print(machine.markdown_table(["", "µs", "Faster than naive", "Over the floor"], rows))
    if not options.dense:
        print(f"Preparing takes {preparing(arena):.1f} times a float32 product with the head.")
    print(f"Prepared, it is {naive / times['prepared auto']:.0f}× faster than plain PyTorch.")


if __name__ == "__main__":
    main()
