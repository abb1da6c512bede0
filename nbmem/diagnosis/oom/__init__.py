"""Findings for a memory error that the kernel saw happen."""
