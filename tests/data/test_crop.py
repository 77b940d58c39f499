import cv2
import numpy as np
import pytest
from PIL import Image

from drbench_datasets.crop import crop_file, crop_fundus, green_clahe
from drbench_datasets.fundus import UNCHECKED, could_be_fundus
from drbench_datasets.images import decode, is_blank
from drbench_datasets.prepare import draw_fundus
from support import REAL_DATA, needs_real_data

COLOUR = (190, 90, 40)


def photograph(background=0, centre=(430, 300), radius=260, text=False, size=(600, 900)):
    pixels = np.full((*size, 3), background, np.uint8)
    cv2.circle(pixels, centre, radius, COLOUR, cv2.FILLED)
    if text:
        cv2.putText(pixels, "02 L 2018", (2, 24), cv2.FONT_HERSHEY_SIMPLEX, 0.8, (255, 0, 0), 2)
    return pixels


def assert_is_disc(pixels, visible_height=512):
    rows, columns = np.mgrid[:512, :512] - 255.5
    depth = np.minimum(256 - np.hypot(rows, columns), visible_height / 2 - np.abs(rows))
    assert np.abs(pixels[depth > 5].astype(int) - COLOUR).max() <= 6
    assert pixels[depth < -5].max() == 0


@pytest.mark.parametrize("background", [0, 16, 40, 255])
@pytest.mark.parametrize("text", [False, True])
def test_the_disc_fills_the_square_and_all_else_is_black(background, text):
    crop = crop_fundus(photograph(background, text=text))
    assert crop.found_disc
    assert_is_disc(crop.pixels)


@pytest.mark.parametrize("background", [0, 255])
def test_a_disc_cut_off_by_the_frame_is_padded_and_not_stretched(background):
    assert_is_disc(crop_fundus(photograph(background, radius=375)).pixels, visible_height=512 * 600 / 750)


def test_a_shadow_does_not_move_the_disc():
    pixels = photograph()
    pixels[:200] = 0
    crop = crop_fundus(pixels)
    assert crop.found_disc and crop.source_side == pytest.approx(520, abs=4)
    assert not crop.pixels[:150].any() and crop.pixels[505, 256].any()


@pytest.mark.parametrize("pixels", [np.zeros((9, 9, 3)), np.full((50, 50, 3), COLOUR), np.ones((1, 1, 3))])
def test_a_picture_without_a_disc_is_kept_whole(pixels):
    crop = crop_fundus(pixels.astype(np.uint8))
    assert not crop.found_disc and (crop.pixels == pixels[0, 0]).all()


def test_a_small_disc_in_a_large_jpeg_is_decoded_in_full(tmp_path):
    Image.fromarray(photograph(centre=(1500, 1300), radius=400, size=(2600, 3000))).save(tmp_path / "a.jpg")
    assert crop_file(tmp_path / "a.jpg").source_side == pytest.approx(800, abs=16)


@pytest.mark.parametrize("width", [0.7, 0.95, 1.05, 1.3])
def test_a_squashed_disc_is_cropped_to_its_own_ellipse(width):
    squashed = cv2.resize(photograph(), None, fx=width, fy=1, interpolation=cv2.INTER_NEAREST)
    crop = crop_fundus(squashed, enlarge=False)
    assert crop.found_disc and crop.source_side == pytest.approx(520 * max(width, 1), abs=5)
    shrunk = (len(crop.pixels) / crop.source_side) ** 2
    assert (crop.pixels[..., 0] > 95).sum() == pytest.approx(squashed[..., 0].astype(bool).sum() * shrunk, rel=0.01)


def filtered(pixels):
    """Ben Graham's filter."""
    return cv2.addWeighted(pixels, 4, cv2.GaussianBlur(pixels, (0, 0), len(pixels) / 25), -4, 128)


def in_disc(pixels, radius, outside):
    return np.where(radius > DISTANCE, pixels, outside).astype(np.uint8)


EYE = np.pad(draw_fundus(2, np.random.default_rng(0)), ((16, 16), (16, 16), (0, 0)))
DISTANCE = np.hypot(*np.mgrid[:160, :160] - 79.5)[..., None]
NOISE = np.random.default_rng(0).normal(size=EYE.shape)
JOINT = cv2.rectangle(np.full_like(EYE, 90), (20, 0), (140, 70), (190,) * 3, cv2.FILLED)
JOINT[85:, 20:140] = 180
NO_PLAIN_BACKGROUND = {
    "radiograph": JOINT,
    "bone in faint tissue": in_disc(220, 40, np.pad(np.full((160, 120, 3), 20), ((0, 0), (20, 20), (0, 0)))),
    "vignette": (np.exp(-((DISTANCE / 35) ** 2)) * (250, 250, 250)).astype(np.uint8),
    "two discs": cv2.circle(EYE.copy(), (142, 142), 14, COLOUR, cv2.FILLED),
    "thin lines": np.where(np.arange(160)[:, None, None] % 12 == 8, 200, EYE).astype(np.uint8),
    "filtered": filtered(EYE),
    "filtered and masked": in_disc(filtered(EYE), 56, 128),
}


@pytest.mark.parametrize("kind", NO_PLAIN_BACKGROUND)
def test_a_picture_is_kept_whole_rather_than_lose_anything(kind):
    pixels = NO_PLAIN_BACKGROUND[kind]
    assert np.array_equal(crop_fundus(pixels, enlarge=False).pixels, pixels)
    assert not np.array_equal(crop_fundus(pixels, enlarge=False, version=UNCHECKED).pixels, pixels)


def test_fundus_photographs_of_every_kind_are_told_from_other_pictures():
    kinds = {
        "colour": EYE,
        "dim": EYE // 4,
        "grey": EYE[..., [1, 1, 1]],
        "cut from inside": EYE[40:120, 40:120],
        "filtered": filtered(EYE),
        "masked": in_disc(filtered(EYE), 56, 128),
        "black corners": in_disc(filtered(EYE), 62, 0),
    }
    others = {
        "lens cap": 10 + 6 * NOISE,
        "dark field": in_disc(COLOUR, 70, 0) / 6 + NOISE,
        "stray light": np.exp(-((DISTANCE / 70) ** 2)) * (90, 40, 20) + NOISE,
        "radiograph": JOINT,
        "tinted radiograph": JOINT * (1, 0.85, 0.65),
        "noise": 128 + 30 * NOISE,
    }
    pictures = {kind: pixels.clip(0, 255).astype(np.uint8) for kind, pixels in (kinds | others).items()}
    assert [kind for kind, pixels in pictures.items() if could_be_fundus(pixels)] == list(kinds)
    assert [kind for kind, pixels in pictures.items() if is_blank(pixels)] == ["lens cap"]


@needs_real_data
@pytest.mark.parametrize(("case", "tolerance"), [("white-border", 5), ("dark-border", 12)])
def test_gdrbenchs_hard_cases_come_out_like_its_own_results(case, tolerance):
    # GDRBench's result for the dark case cuts slightly into the disc, which shifts everything by a few pixels.
    ours, theirs = crop_file(REAL_DATA / f"crop/{case}.jpg").pixels, decode(REAL_DATA / f"crop/{case}.expected.jpg")
    assert np.abs(ours.astype(int) - theirs).mean() < tolerance
    assert ours[:60, :60].max() == 0 and ours[-60:, -60:].max() == 0


def test_green_clahe_masks_denoises_and_raises_the_green_channels_contrast():
    pixels = np.full((512, 512, 3), 255, np.uint8)
    cv2.circle(pixels, (256, 256), 240, (200, 90, 40), cv2.FILLED)
    pixels[200:312, 200:312, 1] += (np.arange(112) % 16).astype(np.uint8)
    result = green_clahe(pixels)
    assert result.shape == pixels.shape and (result == result[..., :1]).all()
    assert result[:40, :40].max() < 8
    assert result[200:312, 200:312, 1].std() > 1.5 * pixels[200:312, 200:312, 1].std()

    pixels[150, 256, 1] = 255  # a speck
    pixels[100:400, 240:260, 0] = 150  # a mark in the red channel alone
    assert np.array_equal(green_clahe(pixels), result)
