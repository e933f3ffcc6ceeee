"""Measures one step, and holds its update back if it is bad. It decides nothing about the run."""
