"""The passes that choose tuned kernels, and lay weights out for them. `compiler.py` has their order."""
