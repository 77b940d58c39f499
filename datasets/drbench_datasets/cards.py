"""What is known about each dataset before any of its files are seen."""

from dataclasses import dataclass, field

GRADE_FOLDERS = ("nodr", "mild_npdr", "moderate_npdr", "severe_npdr", "pdr")
PAPER_DATASETS = ("aptos", "messidor", "deepdr", "ddr")


@dataclass(frozen=True)
class Card:
    name: str
    title: str
    num_grades: int = len(GRADE_FOLDERS)
    counts: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Images of each grade in each official split."""
    source: str = ""
    synthetic: bool = False


CARDS = {
    card.name: card
    for card in (
        Card(
            "aptos",
            "APTOS",
            counts={"train": (1452, 298, 800, 147, 224), "crossval": (353, 72, 199, 46, 71)},
            source="https://www.kaggle.com/competitions/aptos2019-blindness-detection",
        ),
        Card(
            "messidor",
            "Messidor",
            counts={"train": (798, 217, 276, 63, 30), "crossval": (219, 53, 71, 12, 5)},
            source="https://www.adcis.net/en/third-party/messidor2/",
        ),
        Card(
            "deepdr",
            "DeepDR",
            counts={"train": (714, 186, 326, 282, 92), "crossval": (200, 36, 72, 72, 20)},
            source="https://github.com/deepdrdoc/DeepDRiD",
        ),
        Card(
            "ddr",
            "DDR",
            counts={"train": (4385, 441, 3133, 165, 638), "crossval": (1880, 189, 1344, 71, 275)},
            source="https://www.kaggle.com/datasets/mariaherrerot/ddrdataset",
        ),
        Card(
            "idrid",
            "IDRiD",
            counts={"train": (134, 20, 136, 74, 49), "crossval": (34, 5, 32, 19, 13)},
            source="https://ieee-dataport.org/open-access/indian-diabetic-retinopathy-image-dataset-idrid",
        ),
    )
}
