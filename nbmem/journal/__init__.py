"""The versioned on-disk record of one kernel process."""
