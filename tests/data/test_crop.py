import cv2
import numpy as np
import pytest
from PIL import Image

from drbench_datasets.crop import crop_file, crop_fundus, green_clahe
from drbench_datasets.images import decode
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
    assert crop.found_disc and not crop.cut_content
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


def test_a_second_disc_counts_as_content_that_was_cut():
    pixels = photograph(centre=(230, 300), radius=200)
    cv2.circle(pixels, (680, 300), 190, COLOUR, cv2.FILLED)
    crop = crop_fundus(pixels)
    assert crop.found_disc and crop.cut_content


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
