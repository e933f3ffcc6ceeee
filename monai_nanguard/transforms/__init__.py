"""MONAI transforms that detect, fill, flag and describe bad volumes, and the tracing of a pipeline."""
