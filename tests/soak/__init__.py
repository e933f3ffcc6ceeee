"""Long seeded campaigns: `python -m tests.soak`. `test_slice.py` runs a little of each with the other tests."""
