"""Keras's own containers and configs, of every generation."""
