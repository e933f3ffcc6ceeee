import numpy as np
import pytest

from monai_nanguard.scan.slices import INF, NAN, SIDE, cut
from tests.scan.samples import noise


def test_each_slice_goes_through_the_bad_voxel_of_the_bad_channel():
    array = noise((3, 12, 10, 8))
    array[2, 1, 9, 5] = np.inf
    slices = cut(array, (1, 2, 3))
    assert [piece.caption for piece in slices] == ["[2, 1, :, :]", "[2, :, 9, :]", "[2, :, :, 5]"]
    rows, columns = np.nonzero(slices[2].marks == INF)
    assert rows.max() < SIDE / 10 and SIDE / 12 <= columns.min() <= columns.max() <= SIDE / 6


def test_one_voxel_survives_shrinking():
    array = noise((1500, 1100))
    array[777, 333] = np.nan
    (piece,) = cut(array, (0, 1))
    assert max(piece.grey.shape) == SIDE and (piece.marks == NAN).sum() == 1


def test_thick_slices_keep_their_proportions():
    assert cut(noise((40, 40, 10)), (0, 1, 2), [1, 1, 4])[0].grey.shape == (SIDE, SIDE)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, 0.0, True, 1e308, 1j])
def test_a_constant_image_is_black(value):
    (piece,) = cut(np.full((5, 5, 1), value), (0, 1, 2))
    assert not piece.grey.any() and piece.marks.all() == (value != value)


@pytest.mark.parametrize("shape", [(), (7,), (7, 1, 1), (0, 4, 4)])
def test_what_is_no_image_has_no_slices(shape):
    assert cut(np.zeros(shape), range(len(shape))) == ()
