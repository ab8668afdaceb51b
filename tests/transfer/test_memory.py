"""The bounds on a process's resident memory, measured in a process of its own."""

import sys
from pathlib import Path

import jax
import pytest

import meshift
from benchmarks.reshard_trials import numbered, resident, shardings
from meshift.transfer import memory
from tests.worlds import run_world

MIB = 1 << 20
SHAPES = [(1536, 1024)] * 32
LEAF, MAX_BYTES = 6 * MIB, 24 * MIB


def extra_peaks():
    eight, six = shardings(SHAPES, "x=8", ("x",)), shardings(SHAPES, "x=6", ("x",))
    arrays, peaks = numbered(SHAPES, eight, 0), []
    # XLA's own memory is donated first, and then memory that meshift gave it.
    for target, donate in [(six, False), (six, True), (eight, True)]:
        memory.trim()
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        moved = meshift.reshard(arrays, target, donate=donate, max_bytes=MAX_BYTES)
        jax.block_until_ready(moved)
        peaks.append(resident("VmHWM") - before)
        arrays = moved if donate else arrays
        del moved
    return peaks


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_the_output_or_with_donation_a_leaf_plus_max_bytes():
    [(copied, *donated)] = run_world(extra_peaks, processes=1, devices=8)
    assert 31 * LEAF < copied < 32 * LEAF + MAX_BYTES
    assert max(donated) < LEAF + MAX_BYTES
