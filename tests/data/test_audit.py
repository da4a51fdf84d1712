import numpy as np
import pytest
import tensorflow as tf

from tests.support import normal
from tfdist.data import audit, from_arrays, from_files

Dataset = tf.data.Dataset


def findings(report):
    return report.repeated, report.lost, report.torn, report.unequal_steps, report.ok


def test_a_pipeline_passes_by_its_order_and_by_its_content():
    x = normal(40, 3)
    pipeline = from_arrays(x, 12, groups=4)
    by_content = audit(lambda *shard: pipeline.dataset(0, *shard), 5, expected=x, groups=4)
    for report in (audit(pipeline, 5), by_content):
        assert findings(report) == (0, 0, 0, False, True)
        assert (report.rows, report.steps) == (40, [4] * 5) and "no faults found" in str(report)


def test_faults_of_a_pipeline():
    report = audit(from_files(["a", "b", "a", "c"], 2, shuffle=False), groups=[0, 1, 2, 1])
    assert findings(report) == (1, 0, 1, False, False) and "1, such as 'a'" in str(report)
    sampled = from_arrays((np.arange(10), np.arange(10) > 7), 5).balanced()
    assert findings(audit(sampled))[:2] == (3, 3)


def test_shards_that_shuffle_apart():
    def make(shard, shards):
        return Dataset.range(200).shuffle(200, seed=shard).shard(shards, shard).batch(10)

    distinct = {int(row) for shard in range(2) for batch in make(shard, 2) for row in batch}
    report = audit(make)
    assert report.lost == report.repeated == 200 - len(distinct) > 0


def test_a_strategy_tears_groups_and_a_dropped_remainder_loses_rows():
    batches = Dataset.range(28).batch(12, drop_remainder=True)
    report = audit(batches, 2, expected=28, groups=lambda batch: batch // 4)
    assert findings(report) == (0, 4, 2, False, False)
    assert audit(batches, 3, groups=lambda batch: batch // 4).ok


def test_unequal_steps_and_keys():
    shards = [Dataset.range(n, 9, 2).map(lambda i: {"id": i, "x": 0.0}).batch(2) for n in (0, 1)]
    report = audit(shards, key=lambda batch: batch["id"])
    assert findings(report) == (0, None, None, True, False) and "unequal, [3, 2]" in str(report)


def test_equal_rows_that_are_expected_are_no_repeats():
    x = np.array(["a", "a", "b"])
    assert audit(Dataset.from_tensor_slices(x).batch(2), expected=x).ok


def test_bad_input():
    with pytest.raises(TypeError, match="Pass a Pipeline"):
        audit(np.ones(4))
    with pytest.raises(ValueError, match="never ends"):
        audit(Dataset.range(4).batch(2).repeat())
    with pytest.raises(ValueError, match="rows of `expected`"):
        audit(Dataset.range(4).batch(2), groups=2)
