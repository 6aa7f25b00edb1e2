"""Ways to call a model from other code than Python: as a C library, and from Numba."""
