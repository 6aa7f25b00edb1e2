"""The machinery that walks a model and turns each layer into primitives, by the catalogue in `layers`."""
