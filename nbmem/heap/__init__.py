"""Who holds which bytes, from the roots it is given.

`walk` turns live objects into a small graph, `ledger` divides the graph's bytes among the roots,
and `paths` spells out how a root reaches an object. Nothing here runs code of the user's classes,
and nothing that outlives a call refers to the user's objects.
"""
