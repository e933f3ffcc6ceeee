"""Datasets that keep batches full when some cases are bad."""
