"""TensorFlow's graphs and files as plain data. Nothing here imports TensorFlow."""
