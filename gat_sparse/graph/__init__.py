"""Edges: reading every adjacency form, checking it, and grouping it for the kernels."""
