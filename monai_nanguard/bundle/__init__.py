"""Runs an unedited MONAI bundle under a guard."""
