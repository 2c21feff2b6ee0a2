"""How an edge's logit comes from its key and query. Each score is written once, for every backend."""

from gat_sparse.scores.additive import Additive
from gat_sparse.scores.base import Score
from gat_sparse.scores.dot import Dot
from gat_sparse.scores.gatv2 import GATv2

__all__ = ["Additive", "Dot", "GATv2", "Score"]
