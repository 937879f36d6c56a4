import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dkmeans.kernels.arrays import frozen


@pytest.mark.parametrize("order", "CF")
def test_every_float16_is_widened_exactly(order):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256, order=order)
    with np.errstate(invalid="ignore"):
        expected = halves.astype(np.float32)

    widened = frozen(halves, np.dtype(np.float32))

    assert widened.flags.c_contiguous
    assert_array_equal(widened, expected, strict=True)
    assert_array_equal(np.signbit(widened), np.signbit(expected))
