"""The second process: it samples the kernel, guards it and witnesses its death."""
