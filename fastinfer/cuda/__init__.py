"""A graph as numba.cuda launches. Nothing imports this package until a model is loaded for a GPU."""
