"""Measures spans of time, with the watchdog's help."""
