"""Load tests of `fastinfer serve`. All of them stay on loopback, and end by themselves."""
