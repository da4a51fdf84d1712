"""Hands attention and its gradients to one kernel each, which never store the scores."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence

import tensorflow as tf

from tfdist.engine.fusions.base import Match, row_wise_call, shared
from tfdist.engine.fusions.patterns import MEASURES, number
from tfdist.engine.fusions.score_chain import Factor, NotAttentionError, Operand, ScoreChain
from tfdist.engine.fusions.twin import Replacement
from tfdist.engine.kernels.attention import WIDEST_HEAD, Attention
from tfdist.engine.kernels.building import NotFusedError

_FEWEST_POSITIONS = 32  # The kernel works on 64 at a time.
_KERNELS_LAYOUT = "btnd"


class FusedAttention:
    """Replaces a product, a softmax and a product, with any scaling, mask and dropout between."""

    work, anchor = "attention", "Softmax"

    def match(self, anchor: tf.Operation, live: Collection[tf.Operation]) -> Match | None:
        try:
            chain = ScoreChain(anchor, live)
        except NotAttentionError:
            return None
        kernel, backwards = _kernel_for(chain), chain.backwards()
        arguments, kept = _Arguments(chain), (object(), object())

        def forward(*given: tf.Tensor) -> list[tf.Tensor]:
            out, log_totals = row_wise_call(kernel.forward, given, like=[0, 0])
            return [_from_kernel(out, chain.out.layout), out, log_totals]

        def backward(gradient: tf.Tensor, *given: tf.Tensor) -> list[tf.Tensor]:
            inputs = [_for_kernel(gradient, chain.out.layout), *given]
            results = row_wise_call(kernel.backward, inputs, like=[3, 4, 5])
            return list(map(_from_kernel, results, (e.layout for e in arguments.operands)))

        prepared = arguments.replacement.outputs
        replacements = [
            arguments.replacement,
            Replacement(prepared, [chain.out.tensor, *kept], forward),
            *(Replacement([e.given, *kept, *prepared], e.results, backward) for e in backwards),
            *arguments.measures(),
        ]
        return Match(replacements, kernel.programs()[: 3 if backwards else 1])


class _Arguments:
    """Brings what a chain starts from into the form that the kernels take."""

    def __init__(self, chain: ScoreChain) -> None:
        self._chain, self.operands = chain, (chain.q, chain.k, chain.v)
        self._masks = list(_terms(chain.mask)) if chain.mask is not None else []
        self._static = dict(zip(chain.layout, chain.layouts[0].tensor.shape, strict=True))
        dropout = [chain.rate, *chain.draw.inputs[1:]] if chain.draw else []
        factors = [each.tensor for each in (*chain.scales, *chain.gains)]
        self._inputs = [*(each.tensor for each in self.operands), *factors, *dropout, *self._masks]
        outputs = [object() for _ in range(4 + bool(dropout) + len(self._masks))]
        self.replacement = Replacement(self._inputs, outputs, self._prepared)

    def measures(self) -> Iterator[Replacement]:
        """Replacements for what needs only the shape of the scores."""

        def measured(user: tf.Operation, layout: str, *tensors: tf.Tensor) -> list[tf.Tensor]:
            shape, dtype = [self._length(axis, *tensors) for axis in layout], user.outputs[0].dtype
            if user.type == "Shape":
                return [tf.cast(tf.stack(shape), dtype)]
            return [tf.fill(shape, tf.cast(user.type == "OnesLike", dtype))]

        for tensor, layout in self._chain.layouts:
            for user in tensor.consumers():
                if user.type in MEASURES:
                    compute = functools.partial(measured, user, layout)
                    yield Replacement(self._inputs[:2], user.outputs, compute)

    def _prepared(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        chain, new = self._chain, dict(zip(map(id, self._inputs), tensors, strict=True))
        rows, heads, queries, keys = (self._length(axis, *tensors[:2]) for axis in "bnts")

        def spread(operand: Operand) -> tf.Tensor:
            tensor = _for_kernel(new[id(operand.tensor)], operand.layout)
            if tensor.shape[0] != 1 and tensor.shape[2] == self._static.get("n", 1):
                return tensor
            return tf.broadcast_to(tensor, [rows, tf.shape(tensor)[1], heads, tensor.shape[3]])

        def total(factors: Sequence[Factor]) -> tf.Tensor:
            result = tf.ones([])
            for tensor, divides in factors:
                factor = tf.cast(new[id(tensor)], tf.float32)
                result = result / factor if divides else result * factor
            return result

        def mask(original: tf.Tensor) -> tf.Tensor:
            tensor = new[id(original)]
            for _ in range(len(chain.layout) - tensor.shape.rank):
                tensor = tf.expand_dims(tensor, 0)
            return tensor if "n" in chain.layout else tf.expand_dims(tensor, 1)

        rate, noise = tf.zeros([]), []
        if chain.draw:
            key, counter, algorithm = (new[id(each)] for each in chain.draw.inputs[1:])
            words = tf.raw_ops.StatelessRandomUniformFullIntV2(
                shape=tf.stack([rows, heads, queries + keys]),
                key=key,
                counter=counter,
                alg=algorithm,
                dtype=tf.uint32,
            )
            rate, noise = tf.cast(new[id(chain.rate)], tf.float32), [words]
        factors = tf.stack([total(chain.scales), total(chain.gains), rate])
        return [*map(spread, self.operands), factors, *noise, *map(mask, self._masks)]

    def _length(self, axis: str, q: tf.Tensor, k: tf.Tensor) -> tf.Tensor | int:
        """Of the scores."""
        if (static := self._static.get(axis, 1)) is not None:
            return int(static)
        layout = self._chain.q.layout
        if axis in layout and q.shape[layout.index(axis)] != 1:
            return tf.shape(q)[layout.index(axis)]
        return tf.shape(k)[self._chain.k.layout.index(axis)]


def _kernel_for(chain: ScoreChain) -> Attention:
    operands = chain.q, chain.k, chain.v, chain.out
    dtype, *others = dict.fromkeys(each.tensor.dtype.name for each in operands)
    if others or dtype not in ("float32", "float16", "bfloat16"):
        raise NotFusedError(f"it computes in {' and '.join([dtype, *others])}")
    width, value_width = (e.tensor.shape[e.layout.index("d")] for e in (chain.q, chain.v))
    if max(width or WIDEST_HEAD + 1, value_width or WIDEST_HEAD + 1) > WIDEST_HEAD:
        raise NotFusedError(f"its heads may be wider than {WIDEST_HEAD}")
    scores = chain.layouts[0].tensor.shape
    if min(each or _FEWEST_POSITIONS for each in scores[-2:]) < _FEWEST_POSITIONS:
        raise NotFusedError(f"it has fewer than {_FEWEST_POSITIONS} queries or keys")
    if chain.mask is not None and chain.mask.shape.rank is None:
        raise NotFusedError("its mask is unusual")
    rounds = dtype != "float32" or tf.config.experimental.tensor_float_32_execution_enabled()
    averages = chain.mask is not None and not chain.zeroes_masked
    return shared(Attention(dtype, width, value_width, bool(chain.draw), averages, rounds))


def _terms(mask: tf.Tensor) -> Iterator[tf.Tensor]:
    """Masks that together give `mask`. Each may be far smaller than the scores."""
    operation = mask.op
    if operation.type == "LogicalAnd":
        for each in operation.inputs:
            yield from _terms(each)
    elif operation.type != "OnesLike" and not (
        operation.type == "Fill" and number(operation.inputs[1])
    ):
        yield mask


def _for_kernel(tensor: tf.Tensor, layout: str) -> tf.Tensor:
    if "n" not in layout:
        tensor, layout = tf.expand_dims(tensor, -1), f"{layout}n"
    return tf.transpose(tensor, list(map(layout.replace("s", "t").index, _KERNELS_LAYOUT)))


def _from_kernel(tensor: tf.Tensor, layout: str) -> tf.Tensor:
    own = _KERNELS_LAYOUT
    if "n" not in layout:
        tensor, own = tf.squeeze(tensor, 2), own.replace("n", "")
    return tf.transpose(tensor, list(map(own.index, layout.replace("s", "t"))))
