"""Findings about the machine."""
