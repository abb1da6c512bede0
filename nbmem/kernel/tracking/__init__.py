"""The hooks around each cell, and the kernel's end of the watchdog and the guard."""
