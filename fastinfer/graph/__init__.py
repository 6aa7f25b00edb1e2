"""The primitives, the sizes, and their meaning in NumPy. Nothing here knows Keras."""
