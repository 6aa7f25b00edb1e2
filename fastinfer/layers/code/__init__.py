"""Layers that are code: Lambda layers, and the functions that users give in place of their own classes."""
