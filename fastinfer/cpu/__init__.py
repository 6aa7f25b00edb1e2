"""From a fused graph to native code for the CPU."""
