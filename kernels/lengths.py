"""From the rows' lengths to a flag for each step, in one launch."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["lengths", "batch", "length"])
def mark_steps(
    lengths: tl.tensor,
    live: tl.tensor,
    batch: tl.int64,
    length: tl.int64,
    TIME_MAJOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = place < batch * length
    row, step = (place % batch, place // batch) if TIME_MAJOR else (place // length, place % length)
    own = tl.load(lengths + row, real, 0)
    tl.device_assert((step > 0) | ((own >= 0) & (own <= length)), "each sequence_length is out of range")
    tl.store(live + place, step < own, real)
