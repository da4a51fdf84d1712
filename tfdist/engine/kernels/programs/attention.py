"""Attention that never stores its scores, by the method of FlashAttention-2 (Dao 2023).

Queries, keys and values are [row, position, head, width]. A block holds `OWN` queries and visits
the keys 64 at a time, or the other way round. One int64 has a position's mask for such a visit.
"""

import triton
import triton.language as tl
from triton.language import tensor as Tensor

VISITED = tl.constexpr(64)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.constexpr_function
def _padded(width: int) -> int:
    return max(triton.next_power_of_2(width), 16)


@triton.jit
def _places(array: Tensor, at: Tensor, positions: Tensor, WIDTH: tl.constexpr) -> Tensor:
    """The addresses of one head's vectors, and which of them exist."""
    row, head, heads, length = at
    across = tl.arange(0, _padded(WIDTH))[None, :]
    first = array + (tl.cast(row, tl.int64) * length * heads + head) * WIDTH
    places = first + positions[:, None] * (heads * WIDTH) + across
    return places, (positions[:, None] < length) & (across < WIDTH)


@triton.jit
def _load(array: Tensor, at: Tensor, positions: Tensor, WIDTH: tl.constexpr) -> Tensor:
    places, exists = _places(array, at, positions, WIDTH)
    return tl.load(places, exists, 0.0)


@triton.jit
def _store(
    array: Tensor, values: Tensor, at: Tensor, positions: Tensor, WIDTH: tl.constexpr
) -> None:
    places, exists = _places(array, at, positions, WIDTH)
    tl.store(places, values.to(array.dtype.element_ty), exists)


@triton.jit
def _numbers(array: Tensor, at: Tensor, positions: Tensor) -> Tensor:
    """From a [row, head, position] array."""
    row, head, heads, length = at
    return tl.load(array + (row * heads + head) * length + positions, positions < length, 0)


@triton.jit
def _four(numbers: Tensor) -> Tensor:
    return tl.load(numbers), tl.load(numbers + 1), tl.load(numbers + 2), tl.load(numbers + 3)


@triton.jit
def _settings(sizes: Tensor, factors: Tensor, OWN: tl.constexpr) -> Tensor:
    """The tiles of work in all, the scale for `exp2`, the gain, and dropout's threshold."""
    rows, heads, length, _ = _four(sizes)
    scale, gain = tl.load(factors) * LOG2_E, tl.load(factors + 1)
    return rows * heads * tl.cdiv(length, OWN), scale, gain, tl.load(sizes + 6)


@triton.jit
def _begin(
    work: Tensor, sizes: Tensor, bits: Tensor, spans: Tensor, OWN: tl.constexpr, BACK: tl.constexpr
) -> Tensor:
    """For a tile of work: where its own and the visited vectors are, its positions and its mask.

    Under a causal mask the last queries and the first keys have most to do, so they go first.
    """
    rows, heads, length, other_length = _four(sizes)
    row, head, tiles = work // heads % rows, work % heads, tl.cdiv(length, OWN)
    tile = tiles - 1 - work // (rows * heads) if BACK else work // (rows * heads)
    mask, positions = (
        row * tl.load(sizes + 4) + head * tl.load(sizes + 5),
        tl.arange(0, OWN) + tile * OWN,
    )
    words = bits + mask.to(tl.int64) * tl.cdiv(other_length, VISITED) * tiles * OWN + positions
    span = _four(spans + (mask * tiles + tile) * 4)
    return (
        (row, head, heads, length),
        (row, head, heads, other_length),
        positions,
        (words, tiles * OWN),
        span,
    )


@triton.jit
def _visits(span: Tensor, MASKED: tl.constexpr) -> Tensor:
    """A run of tiles that the mask allows in full is visited apart from the others."""
    first, first_full, last_full, last = span
    return last - first - (last_full - first_full) if MASKED else last_full - first_full


@triton.jit
def _visited(count: Tensor, span: Tensor, MASKED: tl.constexpr) -> Tensor:
    first, first_full, last_full, _ = span
    if MASKED:
        tile = first + count + tl.where(first + count < first_full, 0, last_full - first_full)
    else:
        tile = first_full + count
    return tile, tl.arange(0, VISITED) + tile * VISITED


@triton.jit
def _masked(scores: Tensor, mask: Tensor, tile: Tensor, MASKED: tl.constexpr) -> Tensor:
    if MASKED:
        words, stride = mask
        bits = (
            tl.load(words + tile * stride)[:, None] >> tl.arange(0, VISITED).to(tl.int64)[None, :]
        )
        scores = tl.where(bits.to(tl.int32) & 1 != 0, scores, float("-inf"))
    return scores


@triton.jit
def _is_kept(own: Tensor, visited: Tensor, threshold: Tensor) -> Tensor:
    """Multiply-shift hashing: the product of two random odd words is a random word."""
    return own[:, None] * visited[None, :] >= threshold


@triton.jit
def forward(
    q: Tensor, k: Tensor, v: Tensor, query_noise: Tensor, key_noise: Tensor, factors: Tensor,
    sizes: Tensor, bits: Tensor, spans: Tensor, out: Tensor, log_totals: Tensor,
    OWN: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, DROPS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    tiles, scale, gain, threshold = _settings(sizes, factors, OWN)
    for work in range(tl.program_id(0), tiles, tl.num_programs(0)):
        own, other, positions, mask, span = _begin(work, sizes, bits, spans, OWN, True)
        query = _load(q, own, positions, WIDTH)
        noise = _numbers(query_noise, own, positions) if DROPS else positions
        peak, total = tl.full([OWN], -1e30, tl.float32), tl.zeros([OWN], tl.float32)
        result = tl.zeros([OWN, _padded(VALUE_WIDTH)], tl.float32)
        for masked in tl.static_range(2):
            for count in range(_visits(span, masked)):
                tile, keys = _visited(count, span, masked)
                key, value = _load(k, other, keys, WIDTH), _load(v, other, keys, VALUE_WIDTH)
                scores = tl.dot(query, tl.trans(key), input_precision=PRECISION) * scale
                scores = _masked(scores, mask, tile, masked)
                higher = tl.maximum(peak, tl.max(scores, 1))
                weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
                peak, total = higher, total * decay + tl.sum(weights, 1)
                if DROPS:
                    is_kept = _is_kept(noise, _numbers(key_noise, other, keys), threshold)
                    weights = tl.where(is_kept, weights, 0.0)
                result *= decay[:, None]
                result = tl.dot(weights.to(value.dtype), value, result, input_precision=PRECISION)
        log_total = tl.where(total == 0, 0.0, peak + tl.log2(tl.maximum(total, 1.0)))
        _store(out, result * (gain / tl.maximum(total, 1.0))[:, None], own, positions, VALUE_WIDTH)
        row, head, heads, length = own
        tl.store(
            log_totals + (row * heads + head) * length + positions, log_total, positions < length
        )


@triton.jit
def to_queries(
    q: Tensor, k: Tensor, v: Tensor, query_noise: Tensor, key_noise: Tensor, factors: Tensor,
    sizes: Tensor, bits: Tensor, spans: Tensor,
    log_totals: Tensor, means: Tensor, of_out: Tensor, of_q: Tensor,
    OWN: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, DROPS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The queries' gradient. `means` has each output's product with its gradient, less the gain."""
    tiles, scale, gain, threshold = _settings(sizes, factors, OWN)
    for work in range(tl.program_id(0), tiles, tl.num_programs(0)):
        own, other, positions, mask, span = _begin(work, sizes, bits, spans, OWN, True)
        query, given = _load(q, own, positions, WIDTH), _load(of_out, own, positions, VALUE_WIDTH)
        log_total, mean = _numbers(log_totals, own, positions), _numbers(means, own, positions)
        noise = _numbers(query_noise, own, positions) if DROPS else positions
        result = tl.zeros([OWN, _padded(WIDTH)], tl.float32)
        for masked in tl.static_range(2):
            for count in range(_visits(span, masked)):
                tile, keys = _visited(count, span, masked)
                key, value = _load(k, other, keys, WIDTH), _load(v, other, keys, VALUE_WIDTH)
                scores = tl.dot(query, tl.trans(key), input_precision=PRECISION) * scale
                weights = tl.exp2(_masked(scores - log_total[:, None], mask, tile, masked))
                of_weights = tl.dot(given, tl.trans(value), input_precision=PRECISION)
                if DROPS:
                    is_kept = _is_kept(noise, _numbers(key_noise, other, keys), threshold)
                    of_weights = tl.where(is_kept, of_weights, 0.0)
                of_scores = (weights * (of_weights - mean[:, None])).to(key.dtype)
                result = tl.dot(of_scores, key, result, input_precision=PRECISION)
        _store(of_q, result * (scale / LOG2_E * gain), own, positions, WIDTH)


@triton.jit
def to_keys(
    q: Tensor, k: Tensor, v: Tensor, query_noise: Tensor, key_noise: Tensor, factors: Tensor,
    sizes: Tensor, bits: Tensor, spans: Tensor,
    log_totals: Tensor, means: Tensor, of_out: Tensor, of_k: Tensor, of_v: Tensor,
    OWN: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, DROPS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of keys and values. They come apart, so no two blocks add to one number."""
    tiles, scale, gain, threshold = _settings(sizes, factors, OWN)
    for work in range(tl.program_id(0), tiles, tl.num_programs(0)):
        own, other, positions, mask, span = _begin(work, sizes, bits, spans, OWN, False)
        key, value = _load(k, own, positions, WIDTH), _load(v, own, positions, VALUE_WIDTH)
        noise = _numbers(key_noise, own, positions) if DROPS else positions
        of_key = tl.zeros([OWN, _padded(WIDTH)], tl.float32)
        of_value = tl.zeros([OWN, _padded(VALUE_WIDTH)], tl.float32)
        for masked in tl.static_range(2):
            for count in range(_visits(span, masked)):
                tile, queries = _visited(count, span, masked)
                query = _load(q, other, queries, WIDTH)
                given = _load(of_out, other, queries, VALUE_WIDTH)
                scores = tl.dot(key, tl.trans(query), input_precision=PRECISION) * scale
                scores -= _numbers(log_totals, other, queries)[None, :]
                weights = tl.exp2(_masked(scores, mask, tile, masked))
                kept = weights
                of_weights = tl.dot(value, tl.trans(given), input_precision=PRECISION)
                if DROPS:
                    is_kept = _is_kept(noise, _numbers(query_noise, other, queries), threshold)
                    kept = tl.where(is_kept, kept, 0.0)
                    of_weights = tl.where(is_kept, of_weights, 0.0)
                of_value = tl.dot(kept.to(given.dtype), given, of_value, input_precision=PRECISION)
                of_scores = weights * (of_weights - _numbers(means, other, queries)[None, :])
                of_key = tl.dot(of_scores.to(query.dtype), query, of_key, input_precision=PRECISION)
        _store(of_k, of_key * (scale / LOG2_E * gain), own, positions, WIDTH)
        _store(of_v, of_value * gain, own, positions, VALUE_WIDTH)
