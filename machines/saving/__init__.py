"""Saving and loading of machines and checkpoints, in a file format that contains no pickle."""
