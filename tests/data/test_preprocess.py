import cv2
import numpy as np

from drbench_datasets.preprocess import green_clahe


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
