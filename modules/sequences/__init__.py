"""Layers on sequences of shape (batch, time, n)."""
