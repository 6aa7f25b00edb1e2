"""Layers that change the shape or the size of their input."""
