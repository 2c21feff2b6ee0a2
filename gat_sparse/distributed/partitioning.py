"""Making a rank's shard, from the whole graph or from its own edges."""

import zlib

import torch
from torch import Tensor

from gat_sparse.distributed.halo import Halo
from gat_sparse.distributed.owners import balanced_owners, checked_edges, metis_owners
from gat_sparse.distributed.peers import Group, Peers
from gat_sparse.distributed.shard import Shard
from gat_sparse.graph.graph import Graph
from gat_sparse.graph.topology import LIMIT

FLOWS = ("source_to_target", "target_to_source")
_METHODS = {None: balanced_owners, "metis": metis_owners}
_CHUNK = 1 << 20  # of a checksum, which so copies little


def partition(
    edge_index: Tensor,
    num_nodes: int,
    group: Group = None,
    owner: Tensor | str | None = None,
    *,
    flow: str = "source_to_target",
) -> Shard:
    """This rank's part of a graph. Every rank of the group calls it, with the same arguments.

    Args:
        edge_index: the whole graph, of shape `[2, edges]`. The shard keeps no reference to it.
        num_nodes: of the whole graph.
        group: a process group; by default that of all processes, or this process alone if there is none.
        owner: each node's rank in the group, or "metis" for `metis_owners`; by default `balanced_owners`.
        flow: that of the layers, which says at which end an edge is owned.
    """
    peers = Peers(group)
    with peers.agreement("partition") as facts:
        source, target = _ends(edge_index, num_nodes, flow)
        if owner is None or isinstance(owner, str):
            if owner not in _METHODS:
                raise ValueError(f'owner must be a tensor, "metis" or None, not {owner!r}')
            owner = _METHODS[owner](edge_index if flow == FLOWS[0] else edge_index.flip(0), num_nodes, peers.size)
        owner = _checked_owner(owner, peers.size).to(source.device)
        if len(owner) != num_nodes:
            raise ValueError(f"owner has {len(owner)} entries, but there are {num_nodes} nodes")
        facts["the graph"] = f"{num_nodes} nodes and {len(source)} edges with checksum {_checksum(source, target)}"
        edges = (owner == peers.rank)[target].nonzero().squeeze(1).to(_position_dtype(len(source)))
    return _build(peers, source[edges], target[edges], edges, owner, flow)


def from_local_edges(
    edge_index: Tensor, owner: Tensor, group: Group = None, *, flow: str = "source_to_target"
) -> Shard:
    """As `partition`, but `edge_index` has only the edges into this rank's nodes, by their ids in the whole graph.

    `owner` has each node's rank, and is the same on every rank.
    """
    peers = Peers(group)
    with peers.agreement("from_local_edges"):
        owner = _checked_owner(owner, peers.size)
        source, target = _ends(edge_index, len(owner), flow)
        owner = owner.to(source.device)
        if len(strays := target[(owner != peers.rank)[target]]):
            node = int(strays[0])
            raise ValueError(f"rank {peers.rank} was given an edge into node {node}, which rank {owner[node]} owns")
    edges = torch.arange(len(source), dtype=_position_dtype(len(source)), device=source.device)
    return _build(peers, source, target, edges, owner, flow)


def _ends(edge_index: Tensor, num_nodes: int, flow: str) -> tuple[Tensor, Tensor]:
    if flow not in FLOWS:
        raise ValueError(f"flow must be one of {FLOWS}, not {flow!r}")
    first, second = checked_edges(edge_index, num_nodes)
    return (first, second) if flow == FLOWS[0] else (second, first)


def _checked_owner(owner: Tensor, ranks: int) -> Tensor:
    if not isinstance(owner, Tensor) or owner.is_floating_point():
        raise TypeError(f"owner must be a tensor of integers, not {getattr(owner, 'dtype', type(owner).__name__)}")
    if owner.dim() != 1:
        raise ValueError(f"owner must have shape [nodes], not {list(owner.shape)}")
    owner = owner.long()
    if len(strays := owner[(owner < 0) | (owner >= ranks)]):
        raise ValueError(f"owner holds the rank {strays[0]}, but there are {ranks} ranks")
    return owner


def _position_dtype(edges: int) -> torch.dtype:
    return torch.int32 if edges < LIMIT else torch.int64


def _checksum(*vectors: Tensor) -> int:
    value = 0
    for vector in vectors:
        for chunk in vector.split(_CHUNK):
            value = zlib.crc32(chunk.long().cpu().numpy().tobytes(), value)
    return value


@torch.inference_mode(False)
def _build(peers: Peers, source: Tensor, target: Tensor, edges: Tensor, owner: Tensor, flow: str) -> Shard:
    """Numbers the own nodes first, so that a layer's rule for self-loops on bipartite input fits."""
    with peers.agreement("building a shard") as facts:
        facts |= {"flow": flow, "the owners": f"{len(owner)} nodes with checksum {_checksum(owner)}"}
        is_own = owner == peers.rank
        is_source = torch.zeros_like(is_own)
        is_source[source] = True
        nodes, remote = is_own.nonzero().squeeze(1), (is_source & ~is_own).nonzero().squeeze(1)
        remote = remote[owner[remote].argsort(stable=True)]
        size = len(nodes) + len(remote), len(nodes)
        local = torch.empty_like(owner, dtype=torch.int32)
        local[torch.cat([nodes, remote])] = torch.arange(size[0], dtype=torch.int32, device=owner.device)
        index = torch.stack([local[source], local[target]])
        graph = Graph(index, size) if flow == FLOWS[0] else Graph(index.flip(0), size[::-1])

    received = torch.bincount(owner[remote], minlength=peers.size).tolist()
    sent = peers.swap(received)
    requested = peers.all_to_all(remote.to(peers.device), received, sent).to(owner.device)
    halo = Halo(peers, len(nodes), local[requested].long(), sent, received)
    total_edges, checksum = sum(peers.gather(len(edges))), sum(peers.gather(_checksum(nodes, source, target)))
    return Shard(nodes, edges, remote, len(owner), total_edges, flow, graph, halo, checksum)
