"""The hash functions by which TensorFlow sorts tokens into buckets."""
