"""The guarded step. It knows torch, and no training framework."""
