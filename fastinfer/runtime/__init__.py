"""Calls compiled code: it allocates the results and keeps the state. It knows nothing of how the code was made."""
