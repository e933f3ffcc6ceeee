"""Validation and inference: a bad prediction reaches no metric and no writer."""
