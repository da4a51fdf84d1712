"""An LSTM or a GRU over a whole sequence in one launch. Each block takes a few rows through it.

Arrays are [row, step, gate, unit], with the gates in cuDNN's order: an LSTM's input, forget,
candidate and output, and a GRU's reset, update and candidate. Products take float16, which has
TensorFloat-32's precision in half the space, so that the weights can stay on the chip.
"""

import triton
import triton.language as tl
from triton.language import tensor as Tensor

ROWS = tl.constexpr(4)
AHEAD = tl.constexpr(4)  # Steps whose inputs are loaded before they are needed.
KEPT = tl.constexpr(5)  # Numbers that the backward pass needs for each unit and step.


@triton.constexpr_function
def _padded(units: int) -> int:
    return max(triton.next_power_of_2(units), 16)


@triton.jit
def _tanh(x: Tensor) -> Tensor:
    # Near zero the first form would cancel.
    square = x * x
    series = x + x * square * (square * (2 / 15) - 1 / 3)
    return tl.where(square < 0.01, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _matrix(weights: Tensor, gate: Tensor, UNITS: tl.constexpr) -> Tensor:
    units = tl.arange(0, _padded(UNITS))
    places = weights + (gate * UNITS + units[:, None]) * UNITS + units[None, :]
    return tl.load(places, (units < UNITS)[:, None] & (units < UNITS)[None, :], 0.0)


@triton.jit
def _block(
    first: Tensor, lengths: Tensor, sizes: Tensor, UNITS: tl.constexpr
) -> tuple[Tensor, ...]:
    """For [unit, row] tiles: the units, the rows, which places exist, and the rows' lengths."""
    units, rows = tl.arange(0, _padded(UNITS))[:, None], tl.arange(0, ROWS)[None, :] + first
    length = tl.load(lengths + rows, rows < tl.load(sizes), 0)
    return units, rows.to(tl.int64), (units < UNITS) & (rows < tl.load(sizes)), length


@triton.jit
def _gates(
    array: Tensor,
    place: Tensor,
    units: Tensor,
    exists: Tensor,
    COUNT: tl.constexpr,
    UNITS: tl.constexpr,
) -> tuple[Tensor, ...]:
    """Up to five numbers for each unit at one step."""
    first = array + place * (COUNT * UNITS) + units
    a, b = tl.load(first, exists, 0.0), tl.load(first + UNITS, exists, 0.0)
    c = tl.load(first + 2 * UNITS, exists, 0.0)
    d = tl.load(first + 3 * UNITS, exists, 0.0) if COUNT > 3 else c
    return a, b, c, d, tl.load(first + 4 * UNITS, exists, 0.0) if COUNT > 4 else c


@triton.jit
def _store_four(
    first: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, exists: Tensor, UNITS: tl.constexpr
) -> None:
    tl.store(first, a, exists)
    tl.store(first + UNITS, b, exists)
    tl.store(first + 2 * UNITS, c, exists)
    tl.store(first + 3 * UNITS, d, exists)


@triton.jit
def forward(
    projected: Tensor,
    weights: Tensor,
    candidate_bias: Tensor,
    first_h: Tensor,
    first_c: Tensor,
    lengths: Tensor,
    sizes: Tensor,
    outputs: Tensor,
    last_h: Tensor,
    last_c: Tensor,
    kept: Tensor,
    UNITS: tl.constexpr,
    GATES: tl.constexpr,
) -> None:
    """`projected` has the inputs' part of each gate. `weights` is [gate, unit, earlier unit]."""
    steps = tl.load(sizes + 1)
    w0, w1, w2 = _matrix(weights, 0, UNITS), _matrix(weights, 1, UNITS), _matrix(weights, 2, UNITS)
    w3 = _matrix(weights, GATES - 1, UNITS)
    for first in range(tl.program_id(0) * ROWS, tl.load(sizes), tl.num_programs(0) * ROWS):
        units, rows, exists, length = _block(first, lengths, sizes, UNITS)
        h = tl.load(first_h + rows * UNITS + units, exists, 0.0)
        c = tl.load(first_c + rows * UNITS + units, exists, 0.0)
        bias = tl.load(candidate_bias + units, units < UNITS, 0.0)
        for step in tl.range(steps, num_stages=AHEAD):
            place, earlier = rows * steps + step, h.to(tl.float16)
            x0, x1, x2, x3, _ = _gates(projected, place, units, exists, GATES, UNITS)
            g0, g1 = tl.sigmoid(tl.dot(w0, earlier) + x0), tl.sigmoid(tl.dot(w1, earlier) + x1)
            if GATES == 4:
                g2, g3 = _tanh(tl.dot(w2, earlier) + x2), tl.sigmoid(tl.dot(w3, earlier) + x3)
                before, c = c, tl.where(step < length, g1 * c + g0 * g2, c)
                output = g3 * _tanh(c)
            else:
                g3 = tl.dot(w2, earlier) + bias
                before, g2 = h, _tanh(x2 + g0 * g3)
                output = g2 + g1 * (h - g2)
            h = tl.where(step < length, output, h)
            tl.store(outputs + place * UNITS + units, tl.where(step < length, h, 0.0), exists)
            _store_four(kept + place * (KEPT * UNITS) + units, g0, g1, g2, g3, exists, UNITS)
            tl.store(kept + (place * KEPT + 4) * UNITS + units, before, exists)
        tl.store(last_h + rows * UNITS + units, h, exists)
        tl.store(last_c + rows * UNITS + units, c, exists)


@triton.jit
def backward(
    kept: Tensor,
    weights: Tensor,
    of_outputs: Tensor,
    of_last_h: Tensor,
    of_last_c: Tensor,
    lengths: Tensor,
    sizes: Tensor,
    of_gates: Tensor,
    of_first_h: Tensor,
    of_first_c: Tensor,
    UNITS: tl.constexpr,
    GATES: tl.constexpr,
) -> None:
    """`weights` is [gate, earlier unit, unit]. A GRU's fourth gate is its candidate's input."""
    steps = tl.load(sizes + 1)
    w0, w1, w2 = _matrix(weights, 0, UNITS), _matrix(weights, 1, UNITS), _matrix(weights, 2, UNITS)
    w3 = _matrix(weights, GATES - 1, UNITS)
    for first in range(tl.program_id(0) * ROWS, tl.load(sizes), tl.num_programs(0) * ROWS):
        units, rows, exists, length = _block(first, lengths, sizes, UNITS)
        of_h = tl.load(of_last_h + rows * UNITS + units, exists, 0.0)
        of_c = tl.load(of_last_c + rows * UNITS + units, exists, 0.0)
        for done in tl.range(steps, num_stages=AHEAD):
            place, is_used = rows * steps + (steps - 1 - done), steps - 1 - done < length
            g0, g1, g2, g3, before = _gates(kept, place, units, exists & is_used, KEPT, UNITS)
            total = of_h + tl.load(of_outputs + place * UNITS + units, exists & is_used, 0.0)
            if GATES == 4:
                squashed = _tanh(g1 * before + g0 * g2)
                cell = of_c + total * g3 * (1 - squashed * squashed)
                d0, d1 = cell * g2 * g0 * (1 - g0), cell * before * g1 * (1 - g1)
                d2, d3 = cell * g0 * (1 - g2 * g2), total * squashed * g3 * (1 - g3)
                of_c, direct = tl.where(is_used, cell * g1, of_c), 0.0
            else:
                d3 = tl.where(is_used, total * (1 - g1) * (1 - g2 * g2), 0.0)
                d0, d1 = d3 * g3 * g0 * (1 - g0), total * (before - g2) * g1 * (1 - g1)
                d2, direct = d3 * g0, total * g1
            _store_four(of_gates + place * (4 * UNITS) + units, d0, d1, d2, d3, exists, UNITS)
            # Gradients have any size, so each row's are brought into float16's range.
            peak = tl.maximum(
                tl.maximum(tl.abs(d0), tl.abs(d1)), tl.maximum(tl.abs(d2), tl.abs(d3))
            )
            unit = tl.maximum(tl.max(peak, 0, keep_dims=True) / 16384, 1e-37)
            factor = 1 / unit
            back = tl.dot(w0, (d0 * factor).to(tl.float16))
            back = tl.dot(w1, (d1 * factor).to(tl.float16), back)
            back = tl.dot(w2, (d2 * factor).to(tl.float16), back)
            if GATES == 4:
                back = tl.dot(w3, (d3 * factor).to(tl.float16), back)
            of_h = tl.where(is_used, back * unit + direct, of_h)
        tl.store(of_first_h + rows * UNITS + units, of_h, exists)
        tl.store(of_first_c + rows * UNITS + units, of_c, exists)
