import pytest

from tdstream.numerics import layout


@pytest.fixture(scope="module")
def small_samples():
    """The sample of rows is most of a small model's checkpoint, and a small one also fills up and turns over."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "_MOST_SAMPLED", 600)
        yield
