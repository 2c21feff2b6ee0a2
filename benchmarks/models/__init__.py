"""Whole models: a training step with its optimizer, before and after `gat_sparse.convert`."""
