"""Ways to call a model without fastinfer: as a C library, as a wheel, and from Numba."""
