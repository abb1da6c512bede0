"""The `nbmem` command."""
