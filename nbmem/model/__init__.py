"""Frozen values and units. They hold numbers and text, never the user's objects."""
