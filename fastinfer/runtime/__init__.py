"""Checks the arguments of a call, allocates its results, and calls the compiled code."""
