"""Attention that never stores its scores, by the method of FlashAttention-2 (Dao 2023).

Queries, keys and values are [row, position, head, width]. Positions come in tiles of 64, so one
int64 holds the mask of a query for a tile of keys.
"""

import triton
import triton.language as tl
from triton.language import tensor as Tensor

TILE = tl.constexpr(64)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _tile(
    array: Tensor,
    row: Tensor,
    head: Tensor,
    start: Tensor,
    length: Tensor,
    heads: Tensor,
    WIDTH: tl.constexpr,
) -> tuple[Tensor, ...]:
    """The addresses of one head's vectors at 64 positions, and which of them exist."""
    positions, across = tl.arange(0, TILE) + start, tl.arange(0, _padded(WIDTH))
    first = array + ((tl.cast(row, tl.int64) * length + start) * heads + head) * WIDTH
    places = first + tl.arange(0, TILE)[:, None] * (heads * WIDTH) + across[None, :]
    return places, (positions < length)[:, None] & (across < WIDTH)[None, :]


@triton.constexpr_function
def _padded(width: int) -> int:
    return max(triton.next_power_of_2(width), 16)


@triton.jit
def _load(
    array: Tensor,
    row: Tensor,
    head: Tensor,
    start: Tensor,
    length: Tensor,
    heads: Tensor,
    WIDTH: tl.constexpr,
) -> Tensor:
    places, exists = _tile(array, row, head, start, length, heads, WIDTH)
    return tl.load(places, exists, 0.0)


@triton.jit
def _store(
    array: Tensor,
    values: Tensor,
    row: Tensor,
    head: Tensor,
    start: Tensor,
    length: Tensor,
    heads: Tensor,
    WIDTH: tl.constexpr,
) -> None:
    places, exists = _tile(array, row, head, start, length, heads, WIDTH)
    tl.store(places, values.to(array.dtype.element_ty), exists)


@triton.jit
def _numbers(array: Tensor, pair: Tensor, start: Tensor, length: Tensor) -> Tensor:
    """64 of the numbers that a [row, head, position] array has for one pair of row and head."""
    positions = tl.arange(0, TILE) + start
    return tl.load(array + pair * length + positions, positions < length, 0)


@triton.jit
def _sizes(sizes: Tensor) -> tuple[Tensor, ...]:
    return tl.load(sizes), tl.load(sizes + 1), tl.load(sizes + 2), tl.load(sizes + 3)


@triton.jit
def _span(spans: Tensor, tile: Tensor) -> tuple[Tensor, ...]:
    return tl.load(spans + 2 * tile), tl.load(spans + 2 * tile + 1)


@triton.jit
def _mask_of(sizes: Tensor, row: Tensor, head: Tensor) -> Tensor:
    return row * tl.load(sizes + 4) + head * tl.load(sizes + 5)


@triton.jit
def _words(
    bits: Tensor,
    mask: Tensor,
    query_tile: Tensor,
    key_tile: Tensor,
    query_tiles: Tensor,
    key_tiles: Tensor,
) -> Tensor:
    start = ((mask.to(tl.int64) * key_tiles + key_tile) * query_tiles + query_tile) * TILE
    return tl.load(bits + tl.arange(0, TILE) + start)


@triton.jit
def _masked(scores: Tensor, words: Tensor, keys: Tensor) -> Tensor:
    return tl.where((words >> keys.to(tl.int64)).to(tl.int32) & 1 != 0, scores, float("-inf"))


@triton.jit
def _is_kept(of_queries: Tensor, of_keys: Tensor, threshold: Tensor) -> Tensor:
    """Multiply-shift hashing: the product of two random odd words is a random word."""
    return of_queries * of_keys >= threshold


@triton.jit
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bits: Tensor,
    key_spans: Tensor,
    query_noise: Tensor,
    key_noise: Tensor,
    sizes: Tensor,
    factors: Tensor,
    out: Tensor,
    log_totals: Tensor,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    DROPS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    rows, queries, keys, heads = _sizes(sizes)
    query_tiles, key_tiles = tl.cdiv(queries, TILE), tl.cdiv(keys, TILE)
    scale, gain, threshold = tl.load(factors) * LOG2_E, tl.load(factors + 1), tl.load(sizes + 6)
    for work in range(tl.program_id(0), rows * heads * query_tiles, tl.num_programs(0)):
        # Under a causal mask the last queries have most to do, so they go first.
        pair, tile = work % (rows * heads), query_tiles - 1 - work // (rows * heads)
        row, head, start = pair // heads, pair % heads, tile * TILE
        mask = _mask_of(sizes, row, head)
        first, last = _span(key_spans, mask * query_tiles + tile)
        own = _load(q, row, head, start, queries, heads, WIDTH)
        if DROPS:
            own_noise = _numbers(query_noise, pair, start, queries)[:, None]
        peak, total = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
        result = tl.zeros([TILE, _padded(VALUE_WIDTH)], tl.float32)
        for other in range(first, last):
            key = _load(k, row, head, other * TILE, keys, heads, WIDTH)
            value = _load(v, row, head, other * TILE, keys, heads, VALUE_WIDTH)
            scores = tl.dot(own, tl.trans(key), input_precision=PRECISION) * scale
            words = _words(bits, mask, tile, other, query_tiles, key_tiles)
            scores = _masked(scores, words[:, None], tl.arange(0, TILE)[None, :])
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, total * decay + tl.sum(weights, 1)
            if DROPS:
                noise = _numbers(key_noise, pair, other * TILE, keys)[None, :]
                weights = tl.where(_is_kept(own_noise, noise, threshold), weights, 0.0)
            result *= decay[:, None]
            result = tl.dot(weights.to(value.dtype), value, result, input_precision=PRECISION)
        is_empty = total == 0
        total = tl.where(is_empty, 1.0, total)
        _store(out, result * (gain / total)[:, None], row, head, start, queries, heads, VALUE_WIDTH)
        positions = tl.arange(0, TILE) + start
        log_total = tl.where(is_empty, 0.0, peak + tl.log2(total))
        tl.store(log_totals + pair * queries + positions, log_total, positions < queries)


@triton.jit
def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bits: Tensor,
    key_spans: Tensor,
    query_noise: Tensor,
    key_noise: Tensor,
    sizes: Tensor,
    factors: Tensor,
    query_spans: Tensor,
    log_totals: Tensor,
    means: Tensor,
    out_gradient: Tensor,
    q_gradient: Tensor,
    k_gradient: Tensor,
    v_gradient: Tensor,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    DROPS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`means` has each output's product with its gradient, less the gain.

    Keys and queries take their gradients apart, so no two blocks add to one number.
    """
    rows, queries, keys, heads = _sizes(sizes)
    query_tiles, key_tiles = tl.cdiv(queries, TILE), tl.cdiv(keys, TILE)
    scale, gain, threshold = tl.load(factors) * LOG2_E, tl.load(factors + 1), tl.load(sizes + 6)
    for work in range(tl.program_id(0), rows * heads * key_tiles, tl.num_programs(0)):
        pair, tile = work % (rows * heads), work // (rows * heads)
        row, head, start = pair // heads, pair % heads, tile * TILE
        mask = _mask_of(sizes, row, head)
        first, last = _span(query_spans, mask * key_tiles + tile)
        key = _load(k, row, head, start, keys, heads, WIDTH)
        value = _load(v, row, head, start, keys, heads, VALUE_WIDTH)
        if DROPS:
            own_noise = _numbers(key_noise, pair, start, keys)[:, None]
        of_key = tl.zeros([TILE, _padded(WIDTH)], tl.float32)
        of_value = tl.zeros([TILE, _padded(VALUE_WIDTH)], tl.float32)
        for other in range(first, last):
            query = _load(q, row, head, other * TILE, queries, heads, WIDTH)
            given = _load(out_gradient, row, head, other * TILE, queries, heads, VALUE_WIDTH)
            scores = tl.dot(key, tl.trans(query), input_precision=PRECISION) * scale
            scores -= _numbers(log_totals, pair, other * TILE, queries)[None, :]
            words = _words(bits, mask, other, tile, query_tiles, key_tiles)
            scores = _masked(scores, words[None, :], tl.arange(0, TILE)[:, None])
            weights = tl.exp2(scores)
            kept, of_weights = weights, tl.dot(value, tl.trans(given), input_precision=PRECISION)
            if DROPS:
                noise = _numbers(query_noise, pair, other * TILE, queries)[None, :]
                is_kept = _is_kept(noise, own_noise, threshold)
                kept, of_weights = tl.where(is_kept, kept, 0.0), tl.where(is_kept, of_weights, 0.0)
            of_value = tl.dot(kept.to(given.dtype), given, of_value, input_precision=PRECISION)
            mean = _numbers(means, pair, other * TILE, queries)[None, :]
            of_scores = (weights * (of_weights - mean)).to(query.dtype)
            of_key = tl.dot(of_scores, query, of_key, input_precision=PRECISION)
        _store(k_gradient, of_key * (scale / LOG2_E * gain), row, head, start, keys, heads, WIDTH)
        _store(v_gradient, of_value * gain, row, head, start, keys, heads, VALUE_WIDTH)

    for work in range(tl.program_id(0), rows * heads * query_tiles, tl.num_programs(0)):
        pair, tile = work % (rows * heads), query_tiles - 1 - work // (rows * heads)
        row, head, start = pair // heads, pair % heads, tile * TILE
        mask = _mask_of(sizes, row, head)
        first, last = _span(key_spans, mask * query_tiles + tile)
        query = _load(q, row, head, start, queries, heads, WIDTH)
        given = _load(out_gradient, row, head, start, queries, heads, VALUE_WIDTH)
        log_total = _numbers(log_totals, pair, start, queries)[:, None]
        own_mean = _numbers(means, pair, start, queries)[:, None]
        if DROPS:
            own_noise = _numbers(query_noise, pair, start, queries)[:, None]
        result = tl.zeros([TILE, _padded(WIDTH)], tl.float32)
        for other in range(first, last):
            key = _load(k, row, head, other * TILE, keys, heads, WIDTH)
            value = _load(v, row, head, other * TILE, keys, heads, VALUE_WIDTH)
            scores = tl.dot(query, tl.trans(key), input_precision=PRECISION) * scale - log_total
            words = _words(bits, mask, tile, other, query_tiles, key_tiles)
            scores = _masked(scores, words[:, None], tl.arange(0, TILE)[None, :])
            of_weights = tl.dot(given, tl.trans(value), input_precision=PRECISION)
            if DROPS:
                noise = _numbers(key_noise, pair, other * TILE, keys)[None, :]
                of_weights = tl.where(_is_kept(own_noise, noise, threshold), of_weights, 0.0)
            of_scores = (tl.exp2(scores) * (of_weights - own_mean)).to(key.dtype)
            result = tl.dot(of_scores, key, result, input_precision=PRECISION)
        result *= scale / LOG2_E * gain
        _store(q_gradient, result, row, head, start, queries, heads, WIDTH)
