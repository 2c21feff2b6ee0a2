from typing import Any

from gat_sparse.scores.base import Lanes, Score


class GATv2(Score):
    """`att . LeakyReLU(key + query)` (Brody et al., 2022). The constant is the negative slope."""

    has_att = True

    @staticmethod
    def term(key: Lanes, query: Lanes, att: Lanes, constant: Lanes, ops: Any) -> Lanes:
        return ops.leaky_relu(key + query, constant) * att

    @staticmethod
    def derivative(d_logit: Lanes, key: Lanes, query: Lanes, att: Lanes, constant: Lanes, ops: Any) -> Lanes:
        inner = key + query
        sloped = ops.where(inner > 0, d_logit, d_logit * constant)
        d_inner = sloped * att
        return d_inner, d_inner, sloped * inner
