"""Lets layers and epochs that see the same edges share one `Topology`.

Memory only nominates an entry. A hit needs every index to equal the entry's own copy, because writes
through NumPy or `.data` leave no trace on a tensor.
"""

import threading
import weakref
from typing import Any

from torch import Tensor

from gat_sparse import backends
from gat_sparse.graph.topology import Topology, check_counts, check_indices

MOST_STORAGES = 256
MOST_PER_STORAGE = 8  # slices of one long-lived tensor can be endless

# By the id of a storage, least recently used first. The reference's callback removes the entry.
_entries: dict[int, tuple[weakref.ref[Any], dict[tuple[Any, ...], Topology]]] = {}
_lock = threading.RLock()  # re-entrant: a collection can run a callback at any point
_immutable: weakref.WeakValueDictionary[tuple[Any, ...], Topology] = weakref.WeakValueDictionary()


def _address(source: Tensor, target: Tensor, size: tuple[int, int]) -> tuple[Any, ...]:
    layout = source.dtype, source.size(0), source.stride(), target.stride()
    return source.device, source.data_ptr(), target.data_ptr(), layout, size


def register(topology: Topology) -> None:
    """Lets compiled code, which can pass only tensors, find a `Graph`'s topology."""
    _immutable[_address(*topology.ends(), topology.size)] = topology


def find_registered(source: Tensor, target: Tensor, size: tuple[int, int]) -> Topology | None:
    return _immutable.get(_address(source, target, size))


def look_up(backend: str, source: Tensor, target: Tensor, size: tuple[int, int]) -> Topology:
    """Checks the edges, with one wait for the device, and returns their topology."""
    edges, storage = source.size(0), source.untyped_storage()
    check_counts(edges, size)
    owner, key = id(storage), (source.storage_offset(), edges, size)
    held = _entries.get(owner)
    topology = None if held is None else held[1].get(key)
    if topology is not None:
        topology.record_stream()

    index = backends.load(backend).copy_edges(source, target, size, None if topology is None else topology.index)
    if index is None:
        check_indices(source, target, size)
        raise RuntimeError("edge_index was changed while it was being checked")
    if topology is None or index is not topology.index:
        topology = Topology(index, size)
    with _lock:
        held = _entries.pop(owner, None)
        _, slices = _entries[owner] = held or (weakref.ref(storage, lambda _: _forget(owner)), {})
        slices[key] = topology
        if len(slices) > MOST_PER_STORAGE:
            del slices[next(iter(slices))]
        if len(_entries) > MOST_STORAGES:
            _forget(next(iter(_entries)))
    return topology


def _forget(owner: int) -> None:
    with _lock:
        _entries.pop(owner, None)
