"""What runs inside the user's process: hooks, magics, freeing and widgets."""
