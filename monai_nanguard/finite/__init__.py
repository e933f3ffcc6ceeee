"""Notices spikes, collapses and stalls from the numbers of each step."""
