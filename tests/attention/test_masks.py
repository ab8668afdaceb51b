import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from meshift.attention import masks
from meshift.attention.masks import Band
from tests.attention.dense import documents

EDGES = st.none() | st.integers(-45, 45)


def live_tiles(mask, size):
    widths = [(0, -n % tile) for n, tile in zip(mask.shape, size, strict=True)]
    mask = np.pad(mask, widths)
    return mask.reshape(-1, size[0], mask.shape[1] // size[1], size[1]).any(axis=(1, 3))


def covered(spans, count):
    start, stop = (np.asarray(edge)[..., None] for edge in spans)
    return (start <= np.arange(count)) & (np.arange(count) < stop)


@settings(max_examples=80)
@given(
    st.tuples(*[st.integers(1, 40)] * 2), st.tuples(*[st.integers(1, 9)] * 2), EDGES, EDGES, EDGES
)
def test_spans_hold_exactly_the_tiles_that_a_band_touches(lengths, size, low, high, keys):
    if low is not None and high is not None:
        low, high = sorted((low, high))
    band = Band(low, high, None if keys is None else min(abs(keys), lengths[1]))
    i, j = np.indices(lengths)
    mask = (j - i >= (-99 if low is None else low)) & (j - i <= (99 if high is None else high))
    mask &= j < (99 if keys is None else band.keys)
    live = live_tiles(mask, size)
    np.testing.assert_array_equal(
        covered(masks.key_spans(band, lengths, size), live.shape[1]), live
    )
    np.testing.assert_array_equal(
        covered(masks.query_spans(band, lengths, size), len(live)), live.T
    )
    for row, column in np.ndindex(lengths[0] // size[0], lengths[1] // size[1]):
        first = (row * size[0], column * size[1])
        tile = mask[first[0] :, first[1] :][: size[0], : size[1]]
        assert masks.clear(size, *first, band) == tile.all()


@jax.jit
def segment_spans(ids):
    return masks.key_spans(Band(), (50, 50), (4, 4), ids, ids)


@given(st.integers(0, 999))
def test_spans_skip_every_tile_between_two_documents_whatever_their_ids(seed):
    ids = documents(2, 50, seed, count=6)
    live = [live_tiles(row[:, None] == row, (4, 4)) for row in ids]
    np.testing.assert_array_equal(covered(segment_spans(ids), 13), live)


@given(st.integers(0, 999))
def test_spans_lose_no_tile_of_scattered_or_huge_ids(seed):
    random = np.random.default_rng(seed)
    ids = random.choice(random.integers(-(2**31), 2**31, 30, np.int32), (2, 50))
    live = [live_tiles(row[:, None] == row, (4, 4)) for row in ids]
    assert (covered(segment_spans(ids), 13) >= live).all()
