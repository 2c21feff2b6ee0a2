"""Layers, models and the functions that work on them."""
