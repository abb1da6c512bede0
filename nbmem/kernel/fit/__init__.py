"""`nbmem.fit`: runs a few small steps, measures them, and undoes them."""
