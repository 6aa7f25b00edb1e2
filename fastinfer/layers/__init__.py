"""The catalogue: each Keras layer as a few primitives, grouped as Keras's own docs group them."""
