"""The graph optimisations. `relax.transform` finds each by its name."""
