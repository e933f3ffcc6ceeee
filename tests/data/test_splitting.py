"""A part of a batch is what its samples would have been collated to."""

import numpy as np
import pytest
import torch
from monai.data import list_data_collate
from torch.utils.data import default_collate

from monai_nanguard.data.splitting import CannotSplit, select
from tests.support import assert_identical

SAMPLES = {
    "pair": lambda i: (torch.full((2, 3), i), i),
    "named": lambda i: {
        "image": np.full((3, 3), i),
        "name": str(i),
        "spacing": [i + 0.5, 1.0, 2.0],
        "more": {"age": i},
    },
    "triple": lambda i: (torch.full((3,), i), torch.tensor(i), f"case {i}"),
}


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("collate", [default_collate, list_data_collate, list])
@pytest.mark.parametrize("kind", SAMPLES)
def test_a_part_equals_the_collated_samples(kind, collate, size):
    samples, chosen = [SAMPLES[kind](index) for index in range(size)], range(1, size)
    if collate is list:
        samples = [{"sample": torch.full((5,), index)} for index in range(size)]
    assert_identical(select(collate(samples), chosen, size), collate([samples[index] for index in chosen]))


@pytest.mark.parametrize("odd", [torch.zeros(7, 4), object(), [torch.zeros(2, 4), torch.zeros(2, 4)]])
def test_what_cannot_be_told_apart_is_refused(odd):
    with pytest.raises(CannotSplit):
        select({"image": torch.zeros(2, 1, 4), "boxes": odd}, [0], 2)
