"""Layers and automatic differentiation. Use them as `relax.frontend.nn` and `relax.transform.Gradient`."""
