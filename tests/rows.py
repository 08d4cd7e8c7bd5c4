"""Input whose rows can be told apart, in a model's journal as in its answer."""

import numpy as np


def numbered(count, first=0, width=2, **special):
    """Row i holds `first + i`. `at_3=value` puts a value of its own in row 3."""
    x = np.repeat(np.arange(first, first + count, dtype=np.float32)[:, None], width, axis=1)
    for name, value in special.items():
        x[int(name.removeprefix("at_"))] = value
    return x


def assert_doubled(result, x):
    np.testing.assert_array_equal(result["Y"], 2 * x, strict=True)
    assert result.valid.all()
