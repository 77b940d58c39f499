import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from drbench_datasets.crop import store_image
from drbench_datasets.errors import DataError
from drbench_datasets.images import brightest_value, decode, find_bit_depth
from drbench_datasets.prepare import draw_fundus

PICTURE = draw_fundus(2, np.random.default_rng(0))[20:110]
GREY = np.asarray(Image.fromarray(PICTURE).convert("L"))


def distance(a, b):
    return np.abs(a.astype(int) - b).mean()


@pytest.mark.parametrize(("mode", "suffix", "tolerance"), [("RGBA", "png", 0), ("P", "png", 3), ("CMYK", "jpg", 3)])
def test_colour_modes_give_the_same_picture(tmp_path, mode, suffix, tolerance):
    Image.fromarray(PICTURE).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / f"a.{suffix}", quality=98)
    assert distance(decode(tmp_path / f"a.{suffix}"), PICTURE) <= tolerance


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("values", [GREY, GREY.astype(np.uint16) * 257], ids=["8-bit", "16-bit"])
def test_grey_pictures_keep_their_levels(tmp_path, values, suffix):
    Image.fromarray(values).save(tmp_path / f"a.{suffix}")
    assert np.array_equal(decode(tmp_path / f"a.{suffix}"), np.dstack([GREY] * 3))


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("picture", [GREY, PICTURE], ids=["grey", "colour"])
def test_12_bit_values_are_scaled_only_when_the_depth_is_given(tmp_path, picture, suffix):
    path, expected = tmp_path / f"a.{suffix}", np.broadcast_to(np.atleast_3d(picture), PICTURE.shape)
    cv2.imwrite(str(path), np.atleast_3d(picture)[..., ::-1].astype(np.uint16) << 4)
    assert brightest_value(path) == int(picture.max()) << 4
    assert np.array_equal(decode(path, bit_depth=12), expected) and np.array_equal(decode(path), expected >> 4)


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (bytes(128) + b"DICM", "DICOM"),
        (bytes(4) + b"ftypheic", "HEIC"),
        (b"version https://git-lfs", "Git LFS pointer"),
    ],
)
def test_another_format_is_named_whatever_the_extension(tmp_path, content, kind):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(DataError, match=kind):
        decode(tmp_path / "a.jpg")


def test_files_of_different_depths_all_keep_their_levels(tmp_path):
    paths = [tmp_path / f"{bits}.png" for bits in (10, 12, 16)]
    for path in paths:
        Image.fromarray(GREY.astype(np.uint16) << int(path.stem) - 8).save(path)
    depth, notes = find_bit_depth(paths)
    assert depth == 16 and notes[0].startswith("2 ")
    for path in paths:
        store_image(path, tmp_path / "stored.png", "uncropped", depth)
        assert np.array_equal(decode(tmp_path / "stored.png")[..., 0], GREY)


@pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_a_malformed_exif_tag_costs_neither_the_picture_nor_its_orientation(tmp_path, suffix):
    path, orientation = tmp_path / f"a.{suffix}", struct.pack("<HHII", 274, 3, 1, 6)
    for tag in (271, 283, 296, 306, 34665):
        for kind in range(1, 13):
            tags = b"\2\0" + orientation + struct.pack("<HHII", tag, kind, 1, 8) + bytes(4)
            Image.fromarray(PICTURE).save(path, exif=b"Exif\0\0II*\0\x08\0\0\0" + tags, quality=95)
            assert distance(decode(path), np.rot90(PICTURE, -1)) < 5
    Image.fromarray(PICTURE).save(path, exif=b"Exif\0\0no header", quality=95)
    assert distance(decode(path), PICTURE) < 5


def test_transparent_pixels_are_black(tmp_path):
    Image.new("RGBA", (4, 4), (255, 255, 255, 0)).save(tmp_path / "a.png")
    assert not decode(tmp_path / "a.png").any()


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PICTURE)).save(tmp_path / "a.jpg", exif=exif, quality=98, subsampling=0)
    assert distance(decode(tmp_path / "a.jpg"), PICTURE) < 3


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
@pytest.mark.parametrize("min_side", [None, 16])
def test_a_truncated_file_is_refused(tmp_path, suffix, kept, min_side):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(PICTURE).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(DataError, match="Copy it again"):
        decode(path, min_side=min_side)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [15_000, 60_000])
def test_an_oversized_image_is_refused_from_its_header(tmp_path, side):
    Image.fromarray(PICTURE).save(tmp_path / "a.png")
    png = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    (tmp_path / "a.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(DataError, match="more than 200 megapixels"):
        decode(tmp_path / "a.png")
