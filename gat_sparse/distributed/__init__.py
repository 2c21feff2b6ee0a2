"""One graph on several processes. Each owns some nodes and all the edges into them."""

from gat_sparse.distributed.norm import sync_batch_norm
from gat_sparse.distributed.owners import balanced_owners, metis_owners
from gat_sparse.distributed.partitioning import from_local_edges, partition
from gat_sparse.distributed.shard import Shard

__all__ = ["Shard", "balanced_owners", "from_local_edges", "metis_owners", "partition", "sync_batch_norm"]
