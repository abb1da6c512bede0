"""Gathers what the kernel knows about a memory error, for the rules in `diagnosis`."""
