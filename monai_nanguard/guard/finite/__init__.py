"""Finite faults in a guarded run: measuring each step, confirming what the detectors nominate, and answering it."""
