import gzip
import re
import sys

import numpy as np
import pytest

import tfdist
from recipes import image_data, rotations
from tests.data.support import in_order
from tests.support import ROOT, integers, python


@pytest.mark.processes
def test_the_demo_reads_digits():
    result = python("-m", "recipes.classify")
    assert "mirrored strategy with 2 CPU" in result.stderr
    assert float(re.search(r"Held-out accuracy: ([\d.]+)% on 359", result.stdout)[1]) >= 97


def test_rotations_are_learned_from_whole_groups_only(tmp_path):
    rotations.write_digits(tmp_path, 300)
    seen, held_out = rotations.load(tmp_path).split(0.8)
    assert rotations.share_upright(rotations.train(seen, tfdist.mirrored(4)), held_out) > 0.85
    torn = tfdist.data.from_arrays(in_order(seen), 64)
    assert rotations.share_upright(rotations.train(torn, tfdist.mirrored(4)), held_out) < 0.6

    (tmp_path / "digit7_rot180.png").unlink()
    with pytest.raises(ValueError, match="digit7' has 3"):
        rotations.load(tmp_path)


def write_idx(path, array):
    content = (
        bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    )
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.mark.parametrize("ending", ["-ubyte.gz", "-ubyte"])
def test_a_folder_of_idx_files(tmp_path, ending):
    images, labels = integers(256, 20, 5, 4).astype("uint8"), np.arange(20, dtype="uint8")
    for split in ("train", "t10k"):
        write_idx(tmp_path / f"{split}-images-idx3{ending}", images)
        write_idx(tmp_path / f"{split}-labels-idx1{ending}", labels)
    data = image_data.load(str(tmp_path))
    assert sorted([*data.train[1], *data.validation[1]]) == list(data.test[1]) == list(range(20))
    np.testing.assert_array_equal(data.train[0][..., 0], images[data.train[1]])

    path = tmp_path / f"t10k-images-idx3{ending}"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"t10k-images.* is not a whole IDX file"):
        image_data.load(str(tmp_path))
    path.unlink()
    with pytest.raises(ValueError, match="has no t10k-images"):
        image_data.load(str(tmp_path))


def test_a_tfds_name(tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    class Shades(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(shape=(4, 4, 1)),
                "label": tfds.features.ClassLabel(num_classes=3),
            }
            return self.dataset_info_from_configs(
                features=tfds.features.FeaturesDict(features), supervised_keys=("image", "label")
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples(30), "test": self._generate_examples(6)}

        def _generate_examples(self, count):
            for row in range(count):
                yield row, {"image": np.full((4, 4, 1), row % 3, np.uint8), "label": row % 3}

    data = image_data.load(Shades.name)
    assert [len(labels) for _, labels in (data.train, data.validation, data.test)] == [27, 3, 6]
    np.testing.assert_array_equal(data.test[0][:, 0, 0, 0], data.test[1])
    with pytest.raises(ValueError, match="--dataset=no_such_set is neither a folder nor"):
        image_data.load("no_such_set")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[recipes\]"'):
        image_data.load("digits")


@pytest.mark.processes
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem)
def test_notebooks_run(path):
    import nbclient
    import nbformat

    notebook = nbclient.execute(nbformat.read(path, 4), cwd=path.parent, timeout=300)
    assert notebook.cells[-1].outputs


@pytest.mark.processes
def test_the_readmes_example_learns():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    result = python("-c", example + "print(max(history.history['val_accuracy']))")
    assert float(result.stdout.splitlines()[-1]) > 0.85
