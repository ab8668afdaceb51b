from tests.released.surface import PINNED, surface


def test_public_surface_is_the_pinned_one():
    """A line may be added, or gain an optional keyword. None may go or change otherwise."""
    assert surface() == PINNED.read_text().splitlines()
