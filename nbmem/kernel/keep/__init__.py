"""Memory back without losing data, and data kept through a death: park, shrink, save, rescue."""
