"""Layers that are code: Lambda layers, and the functions that users give in place of their own classes."""

from fastinfer.layers.code import custom, lambda_layer  # noqa: F401  (importing them fills the registry)
