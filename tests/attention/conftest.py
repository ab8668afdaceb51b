import pytest

from meshift.attention.cpu import Blockwise


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiles of 8, two heads at a time, so that short inputs go through every loop."""
    monkeypatch.setattr(Blockwise, "tuned", lambda scoring, *_: Blockwise(scoring, 8, 128))
