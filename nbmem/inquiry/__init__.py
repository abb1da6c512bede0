"""Gathers facts and applies the rules, for the kernel, the server and the CLI alike."""
