"""Cures for the faults that keep coming back: an overflow in float16, and a gradient at a singular point."""
