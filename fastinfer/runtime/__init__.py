"""Calls compiled code, allocates its results and keeps its state, without knowing how it was made."""
