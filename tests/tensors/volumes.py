"""Hypothesis strategies for volumes of every dtype, byte order, memory layout and container."""

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from monai.data import MetaTensor

DTYPES = ["f2", "f4", "f8", ">f2", ">f4", ">f8", "i1", "u1", "i2", ">i2", "u2", "i4", "u4", "i8", "?"]


@st.composite
def volumes(draw, dtypes=DTYPES, min_dims=0):
    """A pair: a volume as a user might hold it, and a plain NumPy copy of its values."""
    dtype = np.dtype(draw(st.sampled_from(dtypes)))
    native = dtype.newbyteorder("=")
    elements = hnp.from_dtype(native)
    if dtype.kind == "f":
        elements |= st.sampled_from([np.nan, np.inf, -np.inf, 0.0, float(np.finfo(native).max)])
    shape = draw(hnp.array_shapes(min_dims=min_dims, max_dims=4, min_side=draw(st.sampled_from([0, 1, 2, 2]))))
    reference = draw(hnp.arrays(native, shape, elements=elements))
    volume = reference.astype(dtype)
    layout = draw(st.sampled_from(["c", "fortran", "gaps", "reversed"])) if shape else "c"
    if layout == "fortran":
        volume = np.asfortranarray(volume)
    elif layout == "gaps":
        volume = np.stack([volume, np.full_like(volume, np.nan if dtype.kind == "f" else 1)], -1).astype(dtype)[..., 0]
    elif layout == "reversed":
        volume = volume[::-1].copy()[::-1]
    if dtype.isnative and layout != "reversed":
        wrap = draw(st.sampled_from([np.asarray, torch.from_numpy, lambda a: MetaTensor(torch.from_numpy(a))]))
        volume = wrap(volume)
    return volume, reference
