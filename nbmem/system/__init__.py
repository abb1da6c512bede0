"""Readings of processes, cgroups, the host and NVML."""
