"""Turns a fused graph into native code for the CPU."""
