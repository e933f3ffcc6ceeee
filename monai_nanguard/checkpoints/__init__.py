"""Checking and repairing files written by `torch.save`, without loading them."""
