"""Turns a fused graph into kernel launches on places in memory, for any device."""
