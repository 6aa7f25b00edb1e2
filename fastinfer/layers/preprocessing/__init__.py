"""Preprocessing layers, for text, categories, images and audio."""
