"""A batch taken apart: its inputs, targets, samples and names, and what is measured of it."""
