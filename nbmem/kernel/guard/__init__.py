"""The guard inside the kernel: it turns the watchdog's alarms into errors in the cell."""
