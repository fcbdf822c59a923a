"""The adapter for PyTorch functions and modules."""
