"""Lets layers and epochs that see the same edges share one `Topology`.

Memory only nominates an entry. A hit needs every index to equal the entry's own copy, because writes
through NumPy or `.data` leave no trace on a tensor.
"""

import threading
import weakref
from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gat_sparse import backends
from gat_sparse.graph import streams
from gat_sparse.graph.topology import Topology, check_counts, check_indices, snapshot

MOST_ENTRIES = 256
MOST_PER_STORAGE = 8  # slices of one long-lived tensor can be endless


class _Entry(NamedTuple):
    topology: Topology
    copy: Tensor
    storage: weakref.ref[Any]  # its callback removes the entry


_entries: OrderedDict[tuple[Any, ...], _Entry] = OrderedDict()
_lock = threading.RLock()  # re-entrant: a collection can run a callback at any point
_immutable: weakref.WeakValueDictionary[tuple[Any, ...], Topology] = weakref.WeakValueDictionary()


def _address(source: Tensor, target: Tensor, size: tuple[int, int]) -> tuple[Any, ...]:
    return source.device, source.data_ptr(), target.data_ptr(), source.size(0), source.stride(), size


def register(topology: Topology) -> None:
    """Lets compiled code, which can pass only tensors, find a `Graph`'s topology."""
    _immutable[_address(topology.source, topology.target, topology.size)] = topology


def find_registered(source: Tensor, target: Tensor, size: tuple[int, int]) -> Topology | None:
    return _immutable.get(_address(source, target, size))


def look_up(backend: str, source: Tensor, target: Tensor, size: tuple[int, int]) -> Topology:
    """Checks the edges, with one wait for the device, and returns their topology."""
    edges = source.size(0)
    check_counts(edges, size)
    if streams.is_capturing(source):
        raise RuntimeError(
            "a CUDA graph cannot check on each replay that edge_index is unchanged: "
            "pass gat_sparse.Graph(edge_index, size), made before the capture"
        )
    storage = source.untyped_storage()
    key = id(storage), source.storage_offset(), edges, size
    entry = _entries.get(key)
    if entry is not None:
        entry.topology.claim()
    fused = backends.load(backend)
    copy = fused.empty(source, (2, edges), torch.int32) if entry is None else entry.copy
    in_range, unchanged = fused.survey(source, target, size, copy, entry is not None)
    if not in_range:
        check_indices(source, target, size)
        raise RuntimeError("edge_index was changed while it was being checked")
    if entry is None or not unchanged:
        copy = copy if entry is None else snapshot(source, target)
        first, second = copy.unbind()
        entry = _Entry(Topology(first, second, size), copy, weakref.ref(storage, lambda _: _forget(key)))
    _remember(key, entry)
    return entry.topology


def _forget(key: tuple[Any, ...]) -> None:
    with _lock:
        _entries.pop(key, None)


def _remember(key: tuple[Any, ...], entry: _Entry) -> None:
    with _lock:
        is_new = _entries.pop(key, None) is None
        _entries[key] = entry
        if is_new:
            keys = list(_entries)
            siblings = [other for other in keys if other[0] == key[0]]
            for stale in keys[:-MOST_ENTRIES] + siblings[:-MOST_PER_STORAGE]:
                _entries.pop(stale, None)
