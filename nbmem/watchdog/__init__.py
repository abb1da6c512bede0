"""The second process: it samples the kernel, guards it and records its death."""
