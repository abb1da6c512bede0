"""Findings for a memory error that is known only from text."""
