from typing import Any

from gat_sparse.scores.base import Lanes, Score


class Dot(Score):
    """`key . query`, times the constant (Shi et al., 2021)."""

    is_linear = True

    @staticmethod
    def term(key: Lanes, query: Lanes, att: Lanes, constant: Lanes, ops: Any) -> Lanes:
        return key * query

    @staticmethod
    def logit(total: Lanes, constant: Lanes) -> Lanes:
        return total * constant

    @staticmethod
    def derivative(d_logit: Lanes, key: Lanes, query: Lanes, att: Lanes, constant: Lanes, ops: Any) -> Lanes:
        d_total = d_logit * constant
        return d_total * query, d_total * key, d_total
