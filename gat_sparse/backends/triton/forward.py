"""Kernels of the forward pass."""

import triton
import triton.language as tl

from gat_sparse.backends.triton.edge import (
    ATT,
    CONSTANT,
    EDGES,
    begin,
    edges_by_id,
    exp,
    load_edge_terms,
    load_query,
    load_source,
    recompute_weight,
    score_edge,
)
from gat_sparse.backends.triton.splits import (
    find_splits,
    load_entries,
    load_partial,
    longest,
    store_partial,
    tail_splits,
    take_step,
)
from gat_sparse.backends.triton.tiles import Tile, load, load_pair, load_parameter, store, store_pair, zeros

LOWEST = tl.constexpr(-3.4028234663852886e38)  # finite, so a row of -inf logits gets weights of zero
OUT, D_OUT, _, ROW_MAX, TOTAL, D_TOTAL = map(tl.constexpr, range(6))  # the fields of a partial result


@triton.jit
def _absorb(state: Tile, terms: Tile, config: tl.constexpr) -> Tile:
    """Steps of the running softmax. The state and each term are a logit, then four sums relative to it.

    The sums are of weights and of weighted messages, then the derivatives of those two by the query, which
    give `dout_dscore`. A term's two rows are each a factor and a row. Without a softmax, only the rows count.
    """
    row_max, total, out, d_total, d_out = state
    if config.softmax:
        old_max = row_max
        for k in tl.static_range(len(terms)):
            row_max = tl.maximum(row_max, terms[k][0])
        fade = exp(old_max - row_max)
        total, out, d_total, d_out = total * fade, out * fade, d_total * fade, d_out * fade
    for k in tl.static_range(len(terms)):
        logit, count, row, d_count, d_row = terms[k]
        weight = 1.0
        if config.softmax:
            weight = exp(logit - row_max)
            total += weight * count
            d_total += weight * d_count
        out = tl.fma(weight * row[0], row[1], out)
        d_out = tl.fma(weight * d_row[0], d_row[1], d_out)
    return row_max, total, out, d_total, d_out


@triton.jit
def _term_of_edge(
    tensors: Tile, call: Tile, edge: Tile, term: Tile, source: Tile, query: Tile, config: tl.constexpr
) -> Tile:
    if tensors.messages is not None:  # new loops have none
        edge = edge[0], edge[1], edge[2] & (edge[1] < call[EDGES])
    logit, key, message, kept = score_edge(tensors, call, edge, term, source, query, config)
    if tensors.messages is not None:
        message = load(tensors.messages, edge[1], edge[2], 1, config)
    elif config.output == "edges":  # only `stats` are wanted
        message = zeros(1, config)
    slope = 0.0
    if tensors.dout_dscore is not None:
        ones = zeros(1, config) + 1
        slope = config.score.derivative(ones, key, query, call[ATT], call[CONSTANT], config.score.ops)[1]
    factor = kept
    if not config.softmax:
        factor = kept * logit
    return logit, 1.0, (factor, message), slope, (kept * slope, message)


@triton.jit
def _store_split(tensors: Tile, slot: Tile, live: Tile, state: Tile, config: tl.constexpr) -> None:
    row_max, total, out, d_total, d_out = state
    store_partial(tensors, slot, live, row_max, ROW_MAX, 1, config)
    store_partial(tensors, slot, live, total, TOTAL, 1, config)
    if tensors.out is not None or tensors.result is not None:
        store_partial(tensors, slot, live, out, OUT, config.message_channels, config)
    if tensors.dout_dscore is not None:
        store_partial(tensors, slot, live, d_total, D_TOTAL, 1, config)
        store_partial(tensors, slot, live, d_out, D_OUT, config.message_channels, config)


@triton.jit
def _term_of_split(tensors: Tile, slot: Tile, live: Tile, config: tl.constexpr) -> Tile:
    """A field that was not stored feeds only what is not stored."""
    row_max = tl.where(live, load_partial(tensors, slot, live, ROW_MAX, 1, config), float("-inf"))
    total = load_partial(tensors, slot, live, TOTAL, 1, config)
    d_total = load_partial(tensors, slot, live, D_TOTAL, 1, config)
    out = load_partial(tensors, slot, live, OUT, config.message_channels, config)
    d_out = load_partial(tensors, slot, live, D_OUT, config.message_channels, config)
    return row_max, total, (1.0, out), d_total, (1.0, d_out)


@triton.jit
def _finish(tensors: Tile, row: Tile, exists: Tile, is_empty: Tile, state: Tile, config: tl.constexpr) -> None:
    row_max, total, out, d_total, d_out = state
    if config.softmax:
        if tensors.edge_logits is not None or config.score is None:
            is_empty = total == 0  # otherwise a row of -inf logits is an overflow, and gives NaN
        inv_sum = tl.where(is_empty, 0.0, 1 / total)
        out *= inv_sum
        d_out = (d_out - d_total * out) * inv_sum
        if tensors.stats is not None:
            store_pair(tensors.stats, row, exists, row_max, inv_sum, config)
    if tensors.out is not None:
        store(tensors.out, row, exists, out, config.message_channels, config)
    if tensors.dout_dscore is not None:
        store(tensors.dout_dscore, row, exists, d_out, config.message_channels, config)
    if tensors.result is not None:
        if tensors.bias is not None:
            out += load_parameter(tensors.bias, 0, config)
        store(tensors.result, row, exists, out, config.message_channels, config)


@triton.jit(do_not_specialize=["rows", "tails", "edges", "features", "threshold"])
def aggregate(
    tensors: Tile,
    rows: Tile,
    tails: Tile,
    edges: Tile,
    features: Tile,
    constant: Tile,
    threshold: Tile,
    kept_scale: Tile,
    config: tl.constexpr,
) -> None:
    """Sums weighted messages by target. They come from the values, or from `messages`: [edges, heads]."""
    call = begin(tensors, edges, features, constant, threshold, kept_scale, config)
    row, exists, start, length, tail = find_splits(tensors, tl.program_id(0), rows, tails, config)
    query = load_query(tensors, call, row, length > 0, config)
    sums, row_sums = zeros(1, config), zeros(config.message_channels, config)
    state = sums + LOWEST, sums, row_sums, sums, row_sums

    ahead = load_entries(tensors, start, length, 0, config)
    for step in range(0, longest(length), config.unroll):
        taken, ahead = take_step(tensors, ahead, start, length, step, config)
        sources = ()
        for k in tl.static_range(len(taken)):
            sources += (load_source(tensors, call, taken[k][0], taken[k][2], config),)
        edge_terms, terms = load_edge_terms(tensors, call, taken, config), ()
        for k in tl.static_range(len(taken)):
            terms += (_term_of_edge(tensors, call, taken[k], edge_terms[k], sources[k], query, config),)
        state = _absorb(state, terms, config)

    if tails:
        _store_split(tensors, start, exists, state, config)
    else:
        for done in range(0, longest(tail), config.chunk * config.unroll):
            splits, merged = tail_splits(start + length, tail, done, config), ()
            for k in tl.static_range(len(splits)):
                merged += (_term_of_split(tensors, splits[k][0], splits[k][1], config),)
            state = _absorb(state, merged, config)
        _finish(tensors, row, exists, length == 0, state, config)


@triton.jit(do_not_specialize=["first", "stop", "flipped", "edges", "features", "threshold"])
def attention_weights(
    tensors: Tile,
    first: Tile,
    stop: Tile,
    flipped: Tile,
    edges: Tile,
    features: Tile,
    constant: Tile,
    threshold: Tile,
    kept_scale: Tile,
    config: tl.constexpr,
) -> None:
    call = begin(tensors, edges, features, constant, threshold, kept_scale, config)
    edge, target, _exists = edges_by_id(tensors, call, first, stop, flipped, config)
    node, edge_id, live = edge
    source, query = load_source(tensors, call, node, live, config), load_query(tensors, call, target, live, config)
    term = load_edge_terms(tensors, call, (edge,), config)[0]
    weight, _key, _message, kept = score_edge(tensors, call, edge, term, source, query, config)
    if config.softmax:
        row_max, inv_sum = load_pair(tensors.stats, target, live, config)
        weight = recompute_weight(weight, row_max, inv_sum)
    store(tensors.result, edge_id, live, weight * kept, 1, config)


@triton.jit(do_not_specialize=["count"])
def average_heads(
    tensors: Tile, count: tl.int64, heads: tl.constexpr, channels: tl.constexpr, block: tl.constexpr
) -> None:
    """A row's heads can be in different programs of `aggregate`."""
    cell = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    first, total = tensors.out + cell // channels * (heads * channels) + cell % channels, tl.zeros((block,), tl.float32)
    for head in range(heads):
        total += tl.load(first + head * channels, cell < count, other=0)
    total /= heads
    if tensors.bias is not None:
        total += tl.load(tensors.bias + cell % channels)
    tl.store(tensors.result + cell, total, cell < count)
