from typing import Any

from gat_sparse.scores.base import Lanes, Score


class Additive(Score):
    """`LeakyReLU(key + query)` (Veličković et al., 2018). The constant is the negative slope."""

    per_head = True

    @staticmethod
    def term(key: Lanes, query: Lanes, att: Lanes, constant: Lanes, ops: Any) -> Lanes:
        return ops.leaky_relu(key + query, constant)

    @staticmethod
    def derivative(d_logit: Lanes, key: Lanes, query: Lanes, att: Lanes, constant: Lanes, ops: Any) -> Lanes:
        d_inner = ops.where(key + query > 0, d_logit, d_logit * constant)
        return d_inner, d_inner, d_inner
