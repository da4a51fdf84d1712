"""How the replicas' parts of a gradient become the whole batch's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from tfdist.engine.reduction.bucket import Bucket
from tfdist.feeds.blocks import Tensors
from tfdist.strategies.replicas import Replicas


def terms_of[K](bucket: Bucket[K], replicas: Replicas) -> int:
    """How many terms `reduce` gives for a bucket. Several are the replicas' own parts."""
    is_direct = replicas.swaps or (bucket.shards and replicas.workers.count == 1)
    return len(replicas.devices) if is_direct else 1


def reduce[K](
    replicas: Replicas, packed: Mapping[Bucket[K], Sequence[tf.Tensor]]
) -> dict[Bucket[K], list[Tensors]]:
    """Takes each bucket from each replica here, and gives each replica the terms of its sum.

    The stage that needs a sum adds the terms up itself, which saves a launch and a pass over
    memory. Of a bucket with shards, a replica gets only its own row.
    """
    devices, is_alone = replicas.devices, replicas.workers.count == 1
    direct = [each for each in packed if terms_of(each, replicas) > 1]
    terms = {bucket: [list(packed[bucket])] * len(devices) for bucket in direct}
    summed = [bucket for bucket in packed if bucket not in terms]
    totals = replicas.all_sum([[packed[b][at] for b in summed] for at in range(len(devices))])
    terms |= {bucket: [[own[at]] for own in totals] for at, bucket in enumerate(summed)}
    for bucket in (each for each in packed if each.shards):
        sources = packed[bucket] if is_alone else [own for (own,) in terms[bucket]]
        rows = replicas.on_each(tf.unstack, sources)
        terms[bucket] = [
            [each[at] for each in (rows if is_alone else [rows[at]])] for at in range(len(devices))
        ]
    return terms
