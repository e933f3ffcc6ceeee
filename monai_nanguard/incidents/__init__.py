"""The records of a guarded run, and their files."""
