"""From a few measured steps to the largest batch that fits."""
