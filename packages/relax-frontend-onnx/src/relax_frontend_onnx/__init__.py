"""A Relax plugin."""
