"""Relax: a deep-learning compiler for models whose shapes are symbols."""
