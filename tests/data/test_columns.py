"""A column is taken only if no other could be meant, and none that matters is passed over."""

import pytest

from drbench_datasets.adding.labels import TableOptions
from drbench_datasets.adding.tables import read_label_tables
from drbench_datasets.errors import DataError

ROWS = range(20)
GRADES = [n % 5 for n in ROWS]
OTHER_GRADES = [n // 2 % 5 for n in ROWS]
DISEASED = [int(grade > 0) for grade in GRADES]
NAMES = [f"{n}.jpg" for n in ROWS]


def cycle(*values):
    return [values[n % len(values)] for n in ROWS]


@pytest.fixture
def read(tmp_path):
    def read_columns(table, **options):
        table = table if "id" in table or "left" in table else {"image": NAMES, **table}
        lines = [table, *zip(*table.values(), strict=True)]
        (tmp_path / "labels.csv").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
        return read_label_tables([tmp_path / "labels.csv"], TableOptions(**options))

    return read_columns


def grades_of(table):
    return [label.grade for label in table.labels]


@pytest.mark.parametrize(
    ("named", "other"),
    [
        ({"diabetic_retinopathy": DISEASED}, "DR_ICDR"),
        ({"target": [int(grade > 1) for grade in GRADES]}, "Schweregrad"),
        ({"label": [1 - DISEASED[0], *DISEASED[1:]]}, "R"),
        ({"label": cycle(0, 1)}, "final score"),
        ({"DR": DISEASED}, "R"),
        ({"class": OTHER_GRADES}, "final_icdr"),
        ({"education level": OTHER_GRADES}, "R"),
    ],
)
def test_a_rival_for_the_grade_is_shown_with_its_values(read, named, other):
    with pytest.raises(DataError, match=rf"could be in '{next(iter(named))}' .* or '{other}' \(number 3: 0, 1, 2"):
        read({**named, other: GRADES})
    assert grades_of(read({**named, other: GRADES}, columns={"grade": other})) == GRADES


@pytest.mark.parametrize(
    "others",
    [
        {"referable": DISEASED, "dr_present": DISEASED},
        {"Risk of macular edema": cycle(0, 1, 2), "age": [40 + n for n in ROWS], "camera": cycle(1, 2, 3)},
        {"ICDR score": GRADES, "finding": cycle("none", "mild", "moderate", "severe", "PDR")},
        {"patient": [n // 2 for n in ROWS], "patient_age": cycle(50, 60), "": list(ROWS), "old grade": cycle("")},
    ],
)
def test_columns_that_cannot_be_meant_cause_no_question(read, others):
    table = read({"grade": GRADES, **others})
    assert grades_of(table) == GRADES and not table.warnings


@pytest.mark.parametrize(
    "table",
    [
        {"grade": GRADES, "dr_score": [n / 7 for n in ROWS]},
        {"grade": GRADES, "dr_type": cycle("none", "NPDR", "NPDR", "NPDR", "PDR")},
        {"grade": GRADES, "ETDRS": cycle(10, 20, 35, 53, 61)},
        {"dr_grade": GRADES, "SDRG": OTHER_GRADES},
        {"ophthalmologist_diagnosis": GRADES, "scanner": cycle(1, 2, 3)},
        {"grade": GRADES, "id": [f"a{n}" for n in ROWS], "original": NAMES},
    ],
)
def test_a_plain_column_of_grades_is_taken(read, table):
    assert grades_of(read(table)) == GRADES


@pytest.mark.parametrize("other", [{"R": cycle("R0", "R1", "R2", "R3", "R3")}, {"score": cycle(10, 20, 35, 53, 61)}])
def test_yes_or_no_never_beats_a_scale_in_other_codes(read, other):
    with pytest.raises(DataError, match="the grade could be in 'DR'"):
        read({"DR": DISEASED, **other})


def test_the_values_settle_what_the_names_leave_open(read):
    assert grades_of(read({"final_icdr": GRADES})) == GRADES
    assert grades_of(read({"DR": DISEASED, "DR_ICDR": GRADES}, grades=["0", "1"])) == DISEASED
    assert grades_of(read({"label": cycle(1, 0), "diagnosis": cycle("no", "bad")}, grades=["no", "bad"])) == cycle(0, 1)
    with pytest.raises(DataError, match=r"the image could be in 'id' .* or 'Bild' \(number 2: 0\.jpg"):
        read({"id": [n + 1 for n in ROWS], "Bild": NAMES, "grade": GRADES})
    with pytest.raises(DataError, match="no column is named like the grade, which could be in 'dme'"):
        read({"dme": GRADES})


@pytest.mark.parametrize(
    ("header", "values", "role"),
    [
        ("anon_patient_key", [n // 2 for n in ROWS], "patient"),
        ("who", [f"P{n // 2:03}" for n in ROWS], "patient"),
        ("StudyInstanceUID", [f"1.2.{n // 2}" for n in ROWS], "patient"),
        ("exam id", [f"e{n // 2}" for n in ROWS], "patient"),
        ("status", cycle("ok", "reject"), "gradable"),
        ("Image quality", cycle("Adequate", "Inadequate"), "gradable"),
        ("ungradable", cycle(0, 1), "gradable"),
        ("remark", cycle("", "not gradable"), "gradable"),
    ],
)
def test_a_column_that_could_hide_a_leak_or_ungradable_images_is_asked_about(read, header, values, role):
    table = {"grade": GRADES, header: values}
    with pytest.raises(DataError, match=f"'{header}'.*--{role}-column 3 or --{role}-column none"):
        read(table)
    assert grades_of(read(table, columns={role: "none"})) == GRADES
    assert len({label.patient or label.image for label in read(table, columns={role: "3"}).labels}) == 10


@pytest.mark.parametrize(
    "others",
    [
        {"MRN": list(ROWS)},
        {"patient_eye": cycle("left", "right")},
        {"Overall quality": cycle(0, 1)},
        {"dme_gradable": cycle(0, 1)},
        {"second reader": OTHER_GRADES},
    ],
)
def test_a_column_that_can_hide_neither_is_passed_over(read, others):
    assert grades_of(read({"grade": GRADES, **others})) == GRADES


def test_a_column_of_splits_is_read_whatever_its_header_and_one_of_folds_is_mentioned(read):
    labels = read({"grade": GRADES, "origin": cycle("train", "val")}).labels
    assert [label.split for label in labels] == cycle("train", "crossval")
    [note] = [note for note in read({"grade": GRADES, "kfold": cycle(1, 2, 3)}).notes if "kfold" in note]
    assert "--protocol cv" in note and "--split-column" not in note


@pytest.mark.parametrize(
    ("header", "no", "yes"),
    [("gradable", "Ungradable", "Gradable"), ("quality", "Inadequate", "Adequate"), ("is_ungradable", "TRUE", "0.0")],
)
def test_marks_of_gradability(read, header, no, yes):
    assert grades_of(read({"grade": GRADES, header: cycle(no, yes)}, columns={"gradable": header})) == GRADES[1::2]


def test_a_mark_that_is_not_understood_is_an_error(read):
    table = {"grade": GRADES, "gradable": cycle("blurred", "yes")}
    with pytest.raises(DataError, match="line 2: 'blurred' in the column 'gradable' is neither yes nor no"):
        read(table)
    assert grades_of(read(table, ungradable=["blurred"])) == GRADES[1::2]


@pytest.mark.parametrize("grades", [cycle(0, "mild"), cycle(1, 2, 3), cycle(0, 1, 9), cycle(2)])
def test_every_error_about_grades_names_the_column(read, grades):
    with pytest.raises(DataError, match="the column 'DR level'"):
        read({"DR level": grades})


def test_a_grade_column_for_each_eye(read):
    left, right = ([grade if n % 2 == side else "" for n, grade in enumerate(GRADES)] for side in (0, 1))
    with pytest.raises(DataError, match="give both: --grade-column 2,3"):
        read({"OS grade": left, "OD grade": right})
    assert grades_of(read({"OS grade": left, "OD grade": right}, columns={"grade": "2,3"})) == GRADES
    with pytest.raises(DataError, match=r"two grades.*--image-column"):
        read({"a": GRADES, "b": OTHER_GRADES}, columns={"grade": "a,b"})


def test_two_eyes_in_a_row_are_one_patient(read):
    table = {"left": NAMES, "right": [f"r{name}" for name in NAMES], "a": GRADES, "b": [*OTHER_GRADES[:-1], ""]}
    with pytest.raises(DataError, match=r"two eyes in a row.*--image-column 1,2"):
        read(table)
    with pytest.raises(DataError, match="two eyes in a row, in 'left_image'"):
        read({"id": ROWS, "left_image": ROWS, "right_image": range(20, 40), "left_grade": GRADES})
    labels = read(table, columns={"image": "1,2", "grade": "3,4"}).labels
    assert [label.grade for label in labels[::2]] == GRADES and len(labels) == 39
    assert [(label.image, label.grade) for label in labels[1::2]][2] == ("r2.jpg", 1)
    assert labels[0].patient == labels[1].patient != labels[2].patient


@pytest.mark.parametrize(
    "names", [["Mild", "No_DR", "Severe"], ["class_1", "class_0", "class_2"], ["DR", "None", "PDR"]]
)
def test_one_column_for_each_class(read, names):
    table = dict(zip(names, [cycle(1, 0, 0), cycle(0, 1, 0), cycle(0, 0, 1)], strict=True))
    with pytest.raises(DataError, match="one column per class"):
        read(table)
    with pytest.raises(DataError, match="one column per class"):
        read({names[0]: table[names[0]], "age": [40 + n for n in ROWS], **table})
    scale = [names[1], names[0], names[2]]
    assert grades_of(read(table, grades=scale)) == cycle(1, 0, 2)
    with pytest.raises(DataError, match="line 4: with one column per class"):
        read(table, grades=scale[:2])
    assert set(grades_of(read(table, grades=scale[:2], ungradable=scale[2:]))) == {0, 1}


def test_lists_take_their_splits_from_their_names(tmp_path):
    texts = {
        "trainLabels.txt": "a.jpg 0\nb.jpg 1\n",
        "b. Testing Labels.csv": "image,grade\nc,2\n",
        "more.txt": "d.jpg 0",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    paths = [tmp_path / name for name in texts]
    table = read_label_tables(paths[:2])
    assert [label.split for label in table.labels] == ["train", "train", "crossval"] and table.num_grades == 3
    paths[2] = paths[2].rename(tmp_path.parent / "more.txt")  # the test's own folder is called test_…
    with pytest.raises(DataError, match=r"more\.txt does not say which"):
        read_label_tables(paths)
    assert [label.split for label in read_label_tables(paths, TableOptions({"split": "none"})).labels] == [None] * 4
