"""One picture that shows what the crop did to a sample of a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from drbench_datasets.images import decode, save

_COLUMNS, _ROWS = 4, 6
_SIDE, _CAPTION, _GAP = 180, 20, 12
_PAPER = "#56606b"  # unlike both black and white backgrounds


@dataclass(frozen=True, slots=True)
class Cropped:
    source: Path
    result: Path
    found_disc: bool = True
    preparation: str = ""


def write_contact_sheet(crops: Sequence[Cropped], path: Path) -> None:
    """Pairs of before and after. Images in which no disc was found come first, and take up to half the sheet."""
    doubtful = [crop for crop in crops if not crop.found_disc][: _COLUMNS * _ROWS // 2]
    others = [crop for crop in crops if crop not in doubtful]
    spread = np.linspace(0, len(others), min(len(others), _COLUMNS * _ROWS - len(doubtful)), endpoint=False)
    shown = doubtful + [others[int(index)] for index in spread]
    width, height = 2 * _SIDE + 2 * _GAP, _SIDE + _CAPTION + _GAP
    sheet = Image.new("RGB", (_COLUMNS * width + _GAP, -(-len(shown) // _COLUMNS) * height + _GAP), _PAPER)
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for index, crop in enumerate(shown):
        left, top = _GAP + index % _COLUMNS * width, _GAP + index // _COLUMNS * height
        for offset, file in ((0, crop.source), (_SIDE + 4, crop.result)):
            picture = Image.fromarray(decode(file, min_side=_SIDE))
            sheet.paste(ImageOps.pad(picture, (_SIDE, _SIDE), color=_PAPER), (left + offset, top))
        caption = crop.source.name[-32:] + ("" if crop.found_disc else ": no disc found")
        draw.text((left, top + _SIDE + 3), caption, "white" if crop.found_disc else "yellow", font)
    save(np.asarray(sheet), path)
