"""Reads image files into volumes, with the values and the affine that MONAI's `LoadImage` would give."""
