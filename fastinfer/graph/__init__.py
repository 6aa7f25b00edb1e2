"""The primitives, their NumPy meaning, the rewrites and the memory plan. Nothing here knows Keras."""
