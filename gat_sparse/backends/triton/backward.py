"""Kernels of the backward pass.

Programs stride over the blocks of rows in a fixed order, and each owns a row of `shares`, so the
parameters' gradients need no atomics. A `_share` constant is a parameter's place in that row, or None.
"""

import triton
import triton.language as tl

from gat_sparse.backends.triton.edge import (
    ATT,
    CONSTANT,
    begin,
    edges_by_id,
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
from gat_sparse.backends.triton.tiles import (
    Tile,
    load,
    load_pair,
    load_parameter,
    locate,
    over_channels,
    row_lanes,
    store,
    store_pair,
    zeros,
)

D_VALUE, D_OWN, D_ATT = map(tl.constexpr, range(3))  # the fields of a partial result


@triton.jit
def _store_share(tensors: Tile, share: tl.constexpr, values: Tile, config: tl.constexpr) -> None:
    if share is not None:
        row = tl.full((1, 1, 1), share, tl.int32) * tl.num_programs(0) + tl.program_id(0)
        store(tensors.shares, row, row >= 0, tl.sum(values, 1, keep_dims=True), config.channels, config)


@triton.jit
def _load_grad(tensors: Tile, target: Tile, live: Tile, config: tl.constexpr) -> Tile:
    """The gradient of a target's sum of messages. Where the output is by edge, it is in the messages themselves."""
    if config.output == "concat":
        grad = load(tensors.grad, target, live, config.channels, config)
    elif config.output == "mean":
        address, mask = locate(tensors.grad, target.to(tl.int64) * config.channels, live, 0, config.channels, config)
        grad = tl.load(address, mask, other=0).to(tl.float32) * (1 / config.heads)
    else:
        grad = zeros(1, config) + 1
    return grad


@triton.jit(do_not_specialize=["rows"])
def backward_preprocess(tensors: Tile, rows: Tile, config: tl.constexpr, bias_share: tl.constexpr) -> None:
    """Puts what an edge needs of its target in `summary`, and takes the gradients that need no walk."""
    call, d_bias = begin(tensors, 0, 0, 0.0, 0, 0.0, config), zeros(config.message_channels, config)
    block = tl.program_id(0).to(tl.int64)
    while block * config.tile_rows < rows:
        row = row_lanes(block, config)
        exists = row < rows
        grad = _load_grad(tensors, row, exists, config)
        d_bias += grad
        if config.softmax:
            row_max, inv_sum = load_pair(tensors.stats, row, exists, config)
            delta = over_channels(grad * load(tensors.out, row, exists, config.message_channels, config))
            query = delta
            if config.score_channels == 1:
                query = load_query(tensors, call, row, exists, config)
            store_pair(tensors.summary, 2 * row, exists, row_max, inv_sum, config)
            store_pair(tensors.summary, 2 * row + 1, exists, delta, query, config)
        if tensors.dout_dscore is not None:
            d_query = over_channels(grad * load(tensors.dout_dscore, row, exists, config.message_channels, config))
            is_empty = tl.load(tensors.ptr + row, exists) == tl.load(tensors.ptr + row + 1, exists)
            store(tensors.d_query, row, exists, tl.where(is_empty, 0.0, d_query), 1, config)  # not even inf * 0
        block += tl.num_programs(0)
    _store_share(tensors, bias_share, d_bias, config)


@triton.jit
def _load_target(tensors: Tile, call: Tile, target: Tile, live: Tile, config: tl.constexpr) -> Tile:
    grad = _load_grad(tensors, target, live, config)
    row_max, inv_sum, delta = grad, grad, grad  # read only with a softmax
    if config.softmax:
        row_max, inv_sum = load_pair(tensors.summary, 2 * target.to(tl.int64), live, config)
        delta, query = load_pair(tensors.summary + config.heads, 2 * target.to(tl.int64), live, config)
    if not config.softmax or config.score_channels > 1:
        query = load_query(tensors, call, target, live, config)
    return query, grad, row_max, inv_sum, delta


@triton.jit
def _differentiate(
    tensors: Tile,
    call: Tile,
    edge: Tile,
    term: Tile,
    source: Tile,
    target: Tile,
    row: Tile,
    exists: Tile,
    config: tl.constexpr,
) -> Tile:
    """An edge's weight, and its shares of the gradients of its key, its query and `att`.

    Its own gradients go to `row` of `d_edge` and `d_edge_logits`, if those are given.
    """
    _node, edge_id, live = edge
    query, grad, row_max, inv_sum, delta = target
    weight, key, message, kept = score_edge(tensors, call, edge, term, source, query, config)
    if config.output == "edges":
        d_logit = kept * load(tensors.grad, edge_id, live, 1, config)
    else:
        d_logit = kept * over_channels(grad * message)
    if config.softmax:
        weight = recompute_weight(weight, row_max, inv_sum)
        d_logit = weight * (d_logit - delta)
    weight, d_logit = weight * kept, tl.where(live, d_logit, 0.0)

    d_key = zeros(config.score_channels, config)
    d_query, d_att = d_key, d_key
    if config.score is not None:
        d_key, d_query, d_att = config.score.derivative(
            d_logit, key, query, call[ATT], call[CONSTANT], config.score.ops
        )
    if tensors.d_edge is not None:
        d_edge = d_key
        if config.edge_in_message:
            d_edge = tl.fma(weight, grad, d_key)
        store(tensors.d_edge, row, exists, d_edge, config.score_channels, config)
    if tensors.d_edge_logits is not None:
        store(tensors.d_edge_logits, row, exists, d_logit, 1, config)
    return weight, d_key, d_query, d_att


@triton.jit
def _finish_source(tensors: Tile, row: Tile, exists: Tile, value: Tile, sums: Tile, config: tl.constexpr) -> Tile:
    """Passes the gradients of a key and a query that were made from the value on to it, and to what made them."""
    d_value, d_key, d_att, d_att_target = sums
    if tensors.att_source is not None:
        d_value = tl.fma(d_key, load_parameter(tensors.att_source, 0, config), d_value)
        d_att = tl.fma(d_key, value, d_att)
    if tensors.query is None and tensors.d_query is not None:
        d_query = load(tensors.d_query, row, exists, config.score_channels, config)
        if tensors.att_target is not None:
            d_att_target = tl.fma(d_query, value, d_att_target)
            d_query = d_query * load_parameter(tensors.att_target, 0, config)
        d_value += d_query
    if tensors.d_value is not None:
        store(tensors.d_value, row, exists, d_value, config.channels, config)
    if tensors.d_key is not None:
        store(tensors.d_key, row, exists, d_key, config.score_channels, config)
    return d_att, d_att_target


@triton.jit(do_not_specialize=["rows", "tails", "edges", "features", "threshold"])
def backpropagate(
    tensors: Tile,
    rows: Tile,
    tails: Tile,
    edges: Tile,
    features: Tile,
    constant: Tile,
    threshold: Tile,
    kept_scale: Tile,
    config: tl.constexpr,
    by_source: tl.constexpr,
    att_share: tl.constexpr,
    att_target_share: tl.constexpr,
) -> None:
    """By target it gives the query's gradient, and by source all the others. `d_own` is that of the row's query or key.

    `att_share` is that of `att` or `att_source`: no score has both.
    """
    key_is_value: tl.constexpr = tensors.key is None and tensors.att_source is None
    has_own: tl.constexpr = not by_source or tensors.d_key is not None or tensors.att_source is not None
    sums_att: tl.constexpr = att_share is not None and tensors.att is not None
    d_att, d_att_target = zeros(config.channels, config), zeros(config.channels, config)

    block = tl.program_id(0).to(tl.int64)
    blocks = tl.where(tails != 0, tl.num_programs(0), (rows.to(tl.int64) + config.tile_rows - 1) // config.tile_rows)
    while block < blocks:
        row, exists, start, length, tail = find_splits(tensors, block, rows, tails, config)
        call = begin(tensors, edges, features, constant, threshold, kept_scale, config)  # anew, to keep registers free
        # An empty row reads as zero, so that nothing infinite in it meets the zeros of masked-off edges.
        if by_source:
            own = load_source(tensors, call, row, exists if tensors.att_target is not None else length > 0, config)
        else:
            own = _load_target(tensors, call, row, length > 0, config)
        d_value, d_own = zeros(config.channels, config), zeros(config.score_channels, config)

        ahead = load_entries(tensors, start, length, 0, config)
        for step in range(0, longest(length), config.unroll):
            taken, ahead = take_step(tensors, ahead, start, length, step, config)
            others = ()
            for k in tl.static_range(len(taken)):
                if by_source:
                    others += (_load_target(tensors, call, taken[k][0], taken[k][2], config),)
                else:
                    others += (load_source(tensors, call, taken[k][0], taken[k][2], config),)
            terms = load_edge_terms(tensors, call, taken, config)
            for k in tl.static_range(len(taken)):
                edge = taken[k]
                if by_source:
                    source, target = own, others[k]  # type: ignore[var-annotated]
                else:
                    source, target = others[k], own
                weight, d_key, d_query, d_att_term = _differentiate(
                    tensors, call, edge, terms[k], source, target, edge[1], edge[2], config
                )
                if not by_source:
                    d_own += d_query
                elif not key_is_value:
                    d_own += d_key
                elif config.score is not None:
                    d_value += d_key
                if config.output != "edges":
                    d_value = tl.fma(weight, target[1], d_value)
                if sums_att:
                    d_att += d_att_term

        if tails:
            if tensors.d_value is not None:
                store_partial(tensors, start, exists, d_value, D_VALUE, config.channels, config)
            if has_own:
                store_partial(tensors, start, exists, d_own, D_OWN, config.score_channels, config)
            if sums_att:
                store_partial(tensors, start, exists, d_att, D_ATT, config.channels, config)
        else:
            for done in range(0, longest(tail), config.chunk * config.unroll):
                splits = tail_splits(start + length, tail, done, config)
                for k in tl.static_range(len(splits)):
                    slot, live = splits[k]
                    d_value += load_partial(tensors, slot, live, D_VALUE, config.channels, config)
                    d_own += load_partial(tensors, slot, live, D_OWN, config.score_channels, config)
                    if sums_att:
                        d_att += load_partial(tensors, slot, live, D_ATT, config.channels, config)
            if by_source:
                sums = d_value, d_own, d_att, d_att_target
                d_att, d_att_target = _finish_source(tensors, row, exists, own[1], sums, config)
            else:
                store(tensors.d_query, row, exists, d_own, config.score_channels, config)
        block += tl.num_programs(0)

    if tails == 0:
        _store_share(tensors, att_share, d_att, config)
        _store_share(tensors, att_target_share, d_att_target, config)


@triton.jit(do_not_specialize=["first", "stop", "flipped", "edges", "features", "threshold"])
def edge_gradients(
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
    """The edges' own gradients for a range of ids, of which `first` goes to row 0."""
    call = begin(tensors, edges, features, constant, threshold, kept_scale, config)
    edge, node, exists = edges_by_id(tensors, call, first, stop, flipped, config)
    source = load_source(tensors, call, edge[0], edge[2], config)
    target = _load_target(tensors, call, node, edge[2], config)
    term = load_edge_terms(tensors, call, (edge,), config)[0]
    _differentiate(tensors, call, edge, term, source, target, edge[1] - first, exists, config)
