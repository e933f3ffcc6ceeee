"""Handlers for ignite and MONAI engines, and helpers for their loggers and checkpoints."""
