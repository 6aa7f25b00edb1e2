"""The feature columns of Keras 2."""
