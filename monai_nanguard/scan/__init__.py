"""The dataset scan: sources, workers and findings."""
