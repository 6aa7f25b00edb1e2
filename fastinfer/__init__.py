"""Run trained Keras models through fused native kernels, without TensorFlow."""
