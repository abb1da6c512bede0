"""What holds memory in a shell, and letting go of it."""
