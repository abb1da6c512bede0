"""`%%memwatch --lines`: what each line of the notebook's code does to memory.

`profiler` hears of lines from `monitoring` or `tracing`, reads the `gauge`, and books the changes
in the `line_ledger`, under the line numbers that `listings` gives.
"""
