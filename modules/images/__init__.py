"""Layers on feature maps of shape (batch, maps, height, width)."""
