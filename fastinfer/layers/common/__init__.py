"""Arithmetic that layers and operations share."""
