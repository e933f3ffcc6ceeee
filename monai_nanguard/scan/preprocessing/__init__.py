"""Runs cases through the user's transforms, and reports what those make of them."""
