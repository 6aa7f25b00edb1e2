"""Keras's view of a compiled model. No other package knows Keras's calling habits."""
