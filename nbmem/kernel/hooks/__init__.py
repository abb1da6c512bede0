"""The hooks around each cell, and what follows a cell: flags, explanations and reports."""
