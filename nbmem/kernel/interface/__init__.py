"""Magics, and what they put under a cell."""
