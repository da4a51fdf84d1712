import os
from importlib.metadata import distribution

import numpy as np
import pydicom
import pytest
import tensorflow as tf
import tifffile

from tests.data.support import in_order, paletted, save, whole, write_dicom
from tests.support import assert_close, integers
from tfdist.data import BadFileError, from_large_images
from tfdist.data.files import storage
from tfdist.data.images import large

GREY = integers(60_000, 50, 70).astype("uint16")
COLOR = integers(256, 50, 70, 3).astype("uint8")


def stitched(path, tile_size=(20, 32), **options):
    pipeline = from_large_images([path], 5, tile_size=tile_size, with_position=True, **options)
    x = in_order(pipeline)
    assert_close(x["offset"], pipeline.column("offset"), atol=0)
    height, width = x["tile"].shape[1:3]
    image = np.full(
        (*np.add(x["offset"].max(axis=0), (height, width)), x["tile"].shape[-1]), np.nan
    )
    for tile, (top, left) in zip(x["tile"], x["offset"], strict=True):
        image[top : top + height, left : left + width] = tile
    return image


def tiff(**options):
    return lambda path, pixels: tifffile.imwrite(path, pixels, **options)


def planar(**options):
    return lambda path, pixels: tifffile.imwrite(path, np.moveaxis(pixels, -1, 0), **options)


def npy(arrange):
    def write(path, pixels):
        with open(path, "wb") as file:
            np.save(file, arrange(pixels))

    return write


@pytest.mark.parametrize(
    ("pixels", "write"),
    [
        (GREY, tiff()),
        (GREY, tiff(byteorder=">", bigtiff=True)),
        (GREY, tiff(tile=(16, 48), compression="lzw", predictor=True)),
        (GREY, tiff(rowsperstrip=7, compression="zlib", byteorder=">")),
        (GREY.astype("float32") / 7, tiff(tile=(32, 32))),
        (GREY > 30_000, tiff(photometric="minisblack")),
        (COLOR, tiff()),
        (COLOR, planar(photometric="rgb", planarconfig="separate")),
        (COLOR, planar(photometric="rgb", planarconfig="separate", tile=(16, 16))),
        (COLOR, planar(photometric="minisblack", metadata={"axes": "CYX"})),
        (GREY, npy(np.asarray)),
        (GREY, npy(lambda pixels: pixels.astype(">u2"))),
        (COLOR, npy(np.asfortranarray)),
        (GREY, write_dicom),
        (GREY, lambda path, p: write_dicom(path, p, compression=pydicom.uid.RLELossless)),
        (COLOR, lambda path, pixels: write_dicom(path, pixels, "RGB")),
        (GREY, lambda path, pixels: save(path, pixels, format="PNG")),
    ],
)
def test_tiles_make_up_the_image(tmp_path, pixels, write):
    write(tmp_path / "image", pixels)
    assert_close(stitched(tmp_path / "image"), np.atleast_3d(pixels), atol=0)


@pytest.mark.parametrize("write", [tiff(), tiff(tile=(16, 16)), write_dicom, npy(np.asarray)])
def test_remote_files(tmp_path, write):
    write(tmp_path / "image", GREY)
    tf.io.gfile.copy(tmp_path / "image", f"ram://{tmp_path.name}/image")
    assert_close(stitched(f"ram://{tmp_path.name}/image")[..., 0], GREY, atol=0)


def test_jpeg_tiles_as_slides_have_them(tmp_path):
    tifffile.imwrite(tmp_path / "a.svs", COLOR, tile=(16, 16), compression="jpeg")
    assert_close(stitched(tmp_path / "a.svs"), tifffile.imread(tmp_path / "a.svs"), atol=0)


def sample(name):
    return distribution("pydicom-data").locate_file(f"data_store/data/{name}.dcm")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("RG1_UNCR", lambda stored: 2**15 - 1 - stored),  # A chest, with high values dark.
        ("RG3_UNCR", lambda stored: 1023 - stored),
        ("RG3_J2KR", lambda stored: 1023 - stored),
        ("693_UNCR", lambda stored: stored - 1024),  # A CT slice, in Hounsfield units.
    ],
)
def test_real_x_rays(name, expected):
    stored = pydicom.dcmread(sample(name)).pixel_array.astype(float)
    assert_close(stitched(sample(name), 500)[..., 0], expected(stored), atol=0)


def test_normalize_follows_the_window_or_else_the_bits(tmp_path):
    header = pydicom.dcmread(sample("RG3_UNCR"))
    shown = 1 - pydicom.pixels.apply_windowing(header.pixel_array, header) / 1023
    assert_close(stitched(sample("RG3_UNCR"), 880, normalize=True)[..., 0], shown)
    tifffile.imwrite(tmp_path / "a.tif", GREY, photometric="miniswhite")
    assert_close(stitched(tmp_path / "a.tif", normalize=True)[..., 0], 1 - GREY / 65535)


def test_spare_bits_signs_and_rescaling(tmp_path):
    stored = np.array([[0x7001, 0x0FFF]], np.int16)  # 1 and -1, in 12 bits.
    path = write_dicom(tmp_path / "a", stored, bits=12, RescaleSlope=2.5, RescaleIntercept=-10)
    assert stitched(path, (1, 2)).ravel().tolist() == [-7.5, -12.5]


def test_grey_and_colour_mix_and_small_images_are_padded(tmp_path):
    save(tmp_path / "1.tif", 9)
    save(tmp_path / "2.tif", paletted(np.ones((2, 4)), [[0, 0, 0], [1, 2, 3]]))
    x = in_order(from_large_images(tmp_path, 2, tile_size=4, channels=3))
    assert x[:, ::3, 0].tolist() == [[[9] * 3] * 2, [[1, 2, 3], [0, 0, 0]]]


def test_only_the_region_is_read(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "1", np.zeros((512, 512), "uint16"))
    tifffile.imwrite(tmp_path / "2", np.zeros((512, 512), "uint16"), tile=(16, 16))
    write_dicom(tmp_path / "3", np.zeros((1024, 1024), "uint16"))
    pipeline = from_large_images(tmp_path, 3, tile_size=16, tiles_per_image=1)
    dataset, sizes, pread = pipeline.dataset(), [], os.pread
    monkeypatch.setattr(storage.os, "pread", lambda *call: sizes.append(call[1]) or pread(*call))
    assert len(next(iter(dataset))) == 3 and 3 * 512 <= sum(sizes) <= 6 * 512


def test_sampled_tiles_move_each_epoch_and_their_masks_with_them(tmp_path):
    for name in "ab":
        tifffile.imwrite(tmp_path / f"{name}.tif", GREY % 200)
        save(tmp_path / "masks" / f"{name}_mask.png", (GREY % 200).astype("uint8"))
    pipeline = from_large_images(
        tmp_path / "*.tif",
        4,
        tile_size=8,
        tiles_per_image=6,
        with_position=True,
        masks=tmp_path / "masks",
        groups=2,
    )
    places = []
    for x, y in (whole(pipeline, 0), whole(pipeline, 1), in_order(pipeline)):
        assert sorted(x["image"]) == [0] * 6 + [1] * 6
        expected = [GREY[top : top + 8, left : left + 8, None] % 200 for top, left in x["offset"]]
        assert_close([x["tile"], y], [np.stack(expected)] * 2, atol=0)
        places += map(tuple, x["offset"])
    assert len(set(places)) > 33
    assert_close(in_order(pipeline)[0]["offset"], pipeline.column("offset"), atol=0)


def test_sampling_opens_no_file_before_its_turn():
    pipeline = from_large_images([f"absent/{n}.dcm" for n in range(1000)], 8, tiles_per_image=4)
    assert pipeline.steps_per_epoch == 500 and pipeline.split(0.9)[1].num_rows == 400


def test_boxes_are_cut_to_each_tile(tmp_path):
    path = save(tmp_path / "a.tif", np.zeros((10, 20), np.uint8))
    boxes = {path: [[8, 2, 14, 5, 3], [0, 0, 10, 1, 1]]}
    options = {"tile_size": 10, "boxes": boxes, "labels": ["ill"]}
    _, y = in_order(from_large_images([path], 2, max_boxes=2, **options))
    assert y["label"].tolist() == [0, 0] and y["boxes"].tolist() == [
        [[8, 2, 10, 5, 3], [0, 0, 10, 1, 1]],
        [[0, 2, 4, 5, 3], [0, 0, 0, 0, -1]],
    ]
    with pytest.raises(ValueError, match="holds 2 boxes, but max_boxes=1"):
        in_order(from_large_images([path], 2, max_boxes=1, **options))


def test_an_images_tiles_stay_on_one_side(tmp_path):
    for number in range(5):
        save(tmp_path / f"{number}.tif", number)
    pipeline = from_large_images(tmp_path, 4, tile_size=2)
    first, second = (set(in_order(side).ravel()) for side in pipeline.split(0.8))
    assert (len(first), len(second)) == (4, 1) and not first & second
    assert set(in_order(pipeline.subset(pipeline.column("image") == 3)).ravel()) == {3}
    with pytest.raises(ValueError, match="part of an image"):
        pipeline.subset([0, 1])
    assert pipeline.subset([0, 1], partial_images=True).num_rows == 2


def cut_short(write):
    def spoil(path):
        write(path, GREY)
        path.write_bytes(path.read_bytes()[:-100])

    return spoil


@pytest.mark.parametrize("sampling", [{}, {"tiles_per_image": 1}])
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda _: None, "does not exist"),
        (lambda path: path.write_text("hello"), "not an image"),
        (cut_short(tiff()), "cut short"),
        (cut_short(write_dicom), "cut short"),
        (cut_short(npy(np.asarray)), "cut short"),
        (lambda path: tifffile.imwrite(path, np.zeros((5, 8, 8), "uint8")), "a stack"),
        (lambda path: write_dicom(path, np.zeros((5, 8, 8), "uint8")), "5 frames"),
        (lambda path: npy(np.asarray)(path, np.zeros((3, 80, 80))), r"\[height, width, channel\]"),
        (lambda path: tiff(compression="zlib")(path, GREY), "7,000 bytes .*tiled TIFF"),
    ],
)
def test_bad_files_are_named(tmp_path, monkeypatch, write, message, sampling):
    monkeypatch.setattr(large, "MAX_DECODED_BYTES", 5000)
    write(tmp_path / "bad")
    paths = [tmp_path / "bad", save(tmp_path / "good.tif", 1)]
    with pytest.raises(BadFileError, match=f"bad: .*{message}"):
        in_order(from_large_images(paths, 2, tile_size=4, **sampling))
    assert len(in_order(from_large_images(paths, 2, tile_size=4, max_bad_files=1, **sampling))) == 1
