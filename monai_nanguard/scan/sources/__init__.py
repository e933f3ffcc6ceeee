"""Turns what a user names (files, folders, lists, datasets) into cases. Nothing here reads voxels."""
