"""The guards for training loops that use no framework."""
