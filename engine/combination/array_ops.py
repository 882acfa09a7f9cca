"""Array primitives of the kernels: cache-sized blocks, vectorised binary search and subset masks."""

from collections.abc import Callable, Iterator

import numpy as np

from hubscore.engine.arrays import Bools, Floats, Ints

BLOCK_SIZE = 2**16  # elements per working array, so that a few arrays fit in a core's private cache
Checkpoint = Callable[[], None]  # raises if the job was cancelled


def iter_blocks(
    count: int, width: float, checkpoint: Checkpoint | None = None, block_size: int = BLOCK_SIZE
) -> Iterator[slice]:
    """Partition `count` items of `width` elements into slices of about `block_size`. Call `checkpoint` between them."""
    step = max(1, int(block_size // width))
    for start in range(0, count, step):
        if start and checkpoint:
            checkpoint()
        yield slice(start, min(start + step, count))


def search_last_negative(excess: Callable[[Ints], Floats], first: Ints, last: Ints) -> Ints:
    """Return the last index in `[first, last]` where the non-decreasing `excess` is negative, or else `first`.

    `excess` must return a new array, since it is overwritten.
    """
    index = first.copy()
    for bit in reversed(range(int((last - first).max(initial=0)).bit_length())):
        probe = np.minimum(index + (1 << bit), last)
        mask = _to_sign_mask(excess(probe))
        probe -= index
        probe &= mask
        index += probe
    return index


def search_first_nonnegative(excess: Callable[[Ints, int], Floats], first: Ints, count: int) -> Ints:
    """Return the first index in `[first, first + count)` where `excess` is non-negative, or else `first + count`.

    `excess(index, offset)` returns the value at `index + offset`. A common `count` makes this the faster search.
    """
    index = first.copy()
    while count:
        step = (count + 1) // 2
        mask = _to_sign_mask(excess(index, step - 1))
        mask &= step
        index += mask
        count -= step
    return index


def search_sorted_ranges(values: Floats, threshold: Floats, first: Ints, count: int) -> Ints:
    """Return `first + values[first : first + count].searchsorted(threshold)`. `first` and `threshold` broadcast."""
    first = np.broadcast_to(first, np.broadcast_shapes(first.shape, threshold.shape))
    return search_first_nonnegative(lambda index, offset: values[offset:].take(index) - threshold, first, count)


def _to_sign_mask(values: Floats) -> Ints:
    """Overwrite `values` with all bits set where negative and 0 elsewhere. Masks avoid branch mispredictions."""
    bits = values.view(np.int64)
    bits >>= 63
    return bits


def build_subset_masks(start: int, stop: int, n: int) -> Bools:
    """Return `(subset, member)` for subsets numbered `[start, stop)`. Bit i of the number selects member i."""
    octets = np.arange(start, stop, dtype="<u4").view(np.uint8).reshape(-1, 4)
    return np.unpackbits(octets, axis=1, count=n, bitorder="little").view(bool)
