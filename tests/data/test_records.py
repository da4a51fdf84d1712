"""TFRecord files, and the data sets that TFDS prepares."""

import gzip
import os

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

from tests.data.support import batches, in_order, prepare_tfds, write_records
from tests.support import assert_close, integers
from tfdist.data import BadFileError, from_tfds, from_tfrecords
from tfdist.data.files import record_file

RECORDS = [bytes([n]) * (n * 37 % 100) + b"\0" for n in range(1, 64)] + [b""]


@pytest.mark.parametrize("compression", [None, "GZIP", "ZLIB"])
@pytest.mark.parametrize("remote", [False, True])
def test_records_come_as_written(tmp_path, compression, remote):
    folder = f"ram://{tmp_path.name}" if remote else tmp_path
    for name, part in (("a-2", RECORDS[:50]), ("a-10", RECORDS[50:]), ("a-3", [])):
        write_records(f"{folder}/{name}.tfrecord", part, compression)
    pipeline = from_tfrecords(f"{folder}/a-*", 16)
    assert in_order(pipeline).tolist() == RECORDS
    assert sorted(np.concatenate(batches(pipeline))) == sorted(RECORDS)


def test_joined_gzip_files(tmp_path):
    plain = write_records(tmp_path / "plain", RECORDS).read_bytes()
    (tmp_path / "joined").write_bytes(gzip.compress(plain) * 2)
    assert in_order(from_tfrecords(tmp_path / "joined", 16)).tolist() == RECORDS * 2


def test_the_index_is_built_once_for_each_version_of_a_file(tmp_path, monkeypatch):
    path = write_records(tmp_path / "a", RECORDS, "GZIP")
    monkeypatch.setenv("TFDIST_CACHE_DIR", str(tmp_path / "cache"))
    from_tfrecords(path, 4)
    with monkeypatch.context() as patch:
        patch.delattr(record_file, "_write_index")
        patch.delattr(record_file, "_unpack")
        assert from_tfrecords(path, 4).num_rows == 64
    write_records(path, RECORDS[:5], "GZIP")
    assert in_order(from_tfrecords(path, 4)).tolist() == RECORDS[:5]
    assert len(list((tmp_path / "cache").glob("*/*.*"))) == 2

    monkeypatch.setenv("TFDIST_CACHE_DIR", str(path))
    with pytest.raises(ValueError, match="Set TFDIST_CACHE_DIR"):
        from_tfrecords(path, 4, max_bad_files=1)


def test_a_shard_reads_its_own_bytes(tmp_path, monkeypatch):
    pipeline = from_tfrecords(write_records(tmp_path / "a", [bytes(984)] * 400), 40)
    dataset, sizes, pread = pipeline.dataset(0, 1, 4), [], os.pread
    monkeypatch.setattr(os, "pread", lambda *call: sizes.append(call[1]) or pread(*call))
    assert sum(map(len, dataset)) == 100
    assert sum(sizes) == 100 * 1000 - 16 * len(sizes)  # Only neighbours have frames between them.


def flip(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    ("compression", "spoil", "message", "left"),
    [
        (None, lambda c: c[:-3], "cut short", 64),
        (None, lambda c: flip(c, 54), "record 1 is damaged", 64),
        (None, lambda c: flip(c, 70), "record 1 is damaged", 127),
        (None, lambda _: b"text, not records", "not a TFRecord", 64),
        ("GZIP", lambda c: c[:-20], "cut short", 64),
    ],
)
def test_damage_is_named(tmp_path, compression, spoil, message, left):
    write_records(tmp_path / "good", RECORDS)
    bad = write_records(tmp_path / "spoilt", RECORDS, compression)
    bad.write_bytes(spoil(bad.read_bytes()))
    with pytest.raises((BadFileError, tf.errors.OpError), match=f"spoilt: .*{message}"):
        in_order(from_tfrecords(tmp_path, 8))
    assert len(in_order(from_tfrecords(tmp_path, 8, max_bad_files=1))) == left


IMAGES = integers(256, 20, 5, 5, 3).astype("uint8")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfds")
    features = {
        "image": tfds.features.Image(shape=(5, 5, 3)),
        "label": tfds.features.ClassLabel(names=["dog", "cat"]),
        "more": {"text": tfds.features.Text(), "ids": tfds.features.Sequence(np.int32)},
    }
    examples = [
        {"image": image, "label": n % 2, "more": {"text": f"é{n}", "ids": list(range(n))}}
        for n, image in enumerate(IMAGES)
    ]
    splits = {"train": examples[:15], "test": examples[15:]}
    return prepare_tfds(folder, "pets", splits, features, supervised_keys=("image", "label"))


@pytest.mark.parametrize("split", ["train", "train[40%:]+test[:2]", "all"])
def test_a_split_is_what_tfds_reads(prepared, split):
    config = tfds.ReadConfig(interleave_cycle_length=1)
    stock = prepared.as_dataset(split, as_supervised=True, read_config=config).batch(99)
    pipeline = from_tfds(prepared.data_dir, 4, split=split)
    assert_close(in_order(pipeline), next(stock.as_numpy_iterator()), atol=0)
    assert pipeline.class_names == ["dog", "cat"]


def test_all_features_and_other_class_ids(prepared):
    pipeline = from_tfds(prepared, 4, split="test", as_supervised=False, class_names=["cat", "dog"])
    text, count, label = in_order(
        pipeline.map(lambda e: (e["more"]["text"], tf.size(e["more"]["ids"]), e["label"]))
    )
    assert text[0].decode() == "é15" and count.tolist() == [15, 16, 17, 18, 19]
    assert label.tolist() == [0, 1, 0, 1, 0]


def test_tfds_errors(prepared, tmp_path):
    with pytest.raises(FileNotFoundError, match="download_and_prepare"):
        from_tfds("mnist", 4, data_dir=tmp_path)
    with pytest.raises(ValueError, match=r"split='valid' .*has train, test"):
        from_tfds(prepared, 4, split="valid")
    with pytest.raises(ValueError, match="must hold all classes"):
        from_tfds(prepared, 4, class_names=["cat"])
