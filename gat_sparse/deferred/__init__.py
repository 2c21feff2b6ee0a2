"""Runs any `MessagePassing` layer's own code without gathering a row for each edge.

`rewrite` recompiles a method so that its operations go through a `Run`. There `x_j` is a `Deferred`
expression, which `rules` turn into kernels. A `Deferred` is not a tensor, and only rewritten code ever holds
one: a value that anything else could come to see is a real tensor from the start.
"""
