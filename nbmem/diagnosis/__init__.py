"""Pure rules from facts to findings. They own the words."""
