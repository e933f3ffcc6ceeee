"""Inferers that never return a non-finite prediction."""
