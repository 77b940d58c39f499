import csv
import io
import re
import zipfile
from dataclasses import replace

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drbench_datasets.adding.labels import TableOptions
from drbench_datasets.adding.tables import read_label_tables
from drbench_datasets.errors import DataError
from support import REAL_DATA, needs_real_data


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8", **options):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return read_label_tables([tmp_path / "labels.csv"], TableOptions(**options))

    return read_text


def pairs(table):
    return [(label.image, label.grade) for label in table.labels]


@given(
    names=st.lists(st.from_regex(r"[a-zé][a-zü眼0-9 ,;'\"_-]{0,8}[0-9]", fullmatch=True), min_size=3, max_size=9),
    header=st.sampled_from(
        [("image", "grade"), ("Image name", "Retinopathy grade"), ("ID_CODE", "Diagnosis"), ("fileName", "DR")]
    ),
    separator=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    title=st.sampled_from([[], [["Image grades, 2024"]], [["Clinic", "", ""], []], [["sep=;"]]]),
    grade_format=st.sampled_from(["{}", "{}.0", " {} ", "{},0", "{}.000e+00"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    gaps=st.booleans(),
)
def test_a_table_reads_back_however_it_was_saved(
    tmp_path_factory, names, header, separator, ending, encoding, title, grade_format, quoting, gaps
):
    expected = [(name, index % 3) for index, name in enumerate(names)]
    rows = [*title, ["notes", *header]]
    for name, grade in expected:
        rows += [["a; b, c", name, grade_format.format(grade)], *([[], ["", "", ""]] if gaps else [])]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting).writerows(rows)
    path = tmp_path_factory.getbasetemp() / "labels.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    table = read_label_tables([path])
    assert (pairs(table), table.num_grades) == (expected, 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_unicode_needs_no_flag(read, encoding):
    table = read("image;grade;patient\r\né;0;Müller\r\nb;1;Möller\r\n", encoding)
    assert [(label.image, label.patient) for label in table.labels] == [("é", "müller"), ("b", "möller")]


def test_any_other_encoding_is_refused_with_a_flag_that_works(tmp_path):
    (path := tmp_path / "labels.csv").write_bytes("Image;Sévérité\r\na;léger\r\nb;sévère\r\n".encode("cp1252"))
    options = TableOptions({"grade": "Sévérité"}, grades=["léger", "sévère"])
    with pytest.raises(DataError, match=r"line 1: .*not UTF-8.*--encoding cp1252"):
        read_label_tables([path], options)
    assert pairs(read_label_tables([path], replace(options, encoding="cp1252"))) == [("a", 0), ("b", 1)]
    with pytest.raises(DataError, match="'ansi-ish' is no encoding"):
        read_label_tables([path], replace(options, encoding="ansi-ish"))


def test_a_workbook_with_a_title_numbers_and_other_sheets(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    for name in ("2023", "2024"):
        sheet = book.create_sheet(name)
        for row in [
            [],
            [None, "Grades"],
            [None, "IMAGE", "Grade"],
            [None, 7, 0.0],
            [],
            [None, name, 1],
            [None, "c", None],
        ]:
            sheet.append(row)
    book.save(tmp_path / "labels.xlsx")
    with pytest.raises(DataError, match=r"2023, 2024.*--sheet"):
        read_label_tables([tmp_path / "labels.xlsx"])
    table = read_label_tables([tmp_path / "labels.xlsx"], TableOptions(sheet="2024"))
    assert pairs(table) == [("7", 0), ("2024", 1)] and table.labels[1].origin.endswith("line 6")
    assert table.notes[1].startswith("1 ungradable") and "lines 7" in table.notes[1]


@pytest.mark.parametrize("suffix", [".xlsx", ".csv"])
@pytest.mark.parametrize(("place", "value"), [("B3", "#N/A"), ("B3", "#REF!"), ("C3", "#VALUE!"), ("B3", "=D3+1")])
def test_an_error_or_a_formula_without_a_value_is_no_ungraded_image(tmp_path, suffix, place, value):
    book, path = openpyxl.Workbook(), tmp_path / f"labels{suffix}"
    for row in [["image", "grade", "patient", "unused"], ["a", 0, "#1", "#N/A"], ["b", 1, "#2"], ["c", 1, "#3", "=1"]]:
        book.active.append(row)
    book.active[place] = value
    if suffix == ".xlsx":
        book.save(path)
    else:
        path.write_text("\n".join(",".join("" if c is None else str(c) for c in row) for row in book.active.values))
    with pytest.raises(DataError, match="line 3: ") as raised:
        read_label_tables([path])
    [problem] = raised.value.problems
    assert place in problem or (suffix, value[0]) == (".csv", "=")
    if value == "#N/A":
        assert pairs(read_label_tables([path], TableOptions(ungradable=[value]))) == [("a", 0), ("c", 1)]


@pytest.mark.parametrize(
    ("cell", "is_faulty"),
    [
        ('office:value-type="string" office:string-value="" calcext:value-type="error"><text:p>#N/A</text:p>', True),
        ('office:value-type="float" office:value="0" calcext:value-type="error"><text:p>#DIV/0!</text:p>', True),
        (">", True),
        ('office:value-type="string" office:string-value="" calcext:value-type="string"><text:p/>', False),
        ("><text:p/>", False),
    ],
)
def test_formulas_in_an_opendocument_table(tmp_path, cell, is_faulty):
    def text(value):
        return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'

    rows = [text("image") + text("grade"), text("a") + text(0), text("b") + text(1)]
    rows.append(f'{text("c")}<table:table-cell table:formula="of:=[.D4]" {cell}</table:table-cell>')
    table = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(path := tmp_path / "labels.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="one">{table}</table:table>')
    if is_faulty:
        with pytest.raises(DataError, match="B4"):
            read_label_tables([path])
    else:
        assert pairs(read_label_tables([path])) == [("a", 0), ("b", 1)]


def test_a_formula_counts_by_its_stored_value_even_if_that_is_empty(tmp_path):
    book = openpyxl.Workbook()
    for row in [["image", "grade"], ["a", 0], ["b", "=1"], ["c", "=2"]]:
        book.active.append(row)
    book.save(plain := io.BytesIO())
    stored = {rb"><f>1</f><v ?/?>(</v>)?": b"><f>1</f><v>1</v>", rb"><f>2</f>": b' t="str"><f>""</f>'}
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(tmp_path / "labels.xlsx", "w") as target:
        for name in source.namelist():
            content = source.read(name)
            for formula, computed in stored.items():
                content = re.sub(formula, computed, content)
            target.writestr(name, content)
    assert pairs(read_label_tables([tmp_path / "labels.xlsx"])) == [("a", 0), ("b", 1)]


def test_options_name_columns_scales_and_codes(read):
    assert pairs(read("a 0\nb 1\n", columns={"image": "1", "grade": "2"})) == [("a", 0), ("b", 1)]
    table = read(
        "image,Grade A,Grade B\na,0,Severe\nb,0,none\nc,1,9\n",
        columns={"grade": "grade b"},
        grades=["none", "mild", "severe"],
        ungradable=["9"],
    )
    assert (pairs(table), table.num_grades) == ([("a", 2), ("b", 0)], 3)
    assert pairs(read("image,grade\na,1.0\nb,3\n", grades=["1", "2", "3"])) == [("a", 0), ("b", 2)]


def test_splits_and_patients(read):
    text = "image,grade,Split,Patient ID\na,0,Training,7\nb,1,{},7.0\nc,1,TEST,P8\n"
    assert [(each.split, each.patient) for each in read(text.format("val")).labels] == [
        ("train", "7"),
        ("crossval", "7"),
        ("test", "p8"),
    ]
    assert [each.split for each in read(text.format("train")).labels] == ["train", "train", "crossval"]
    assert {each.split for each in read(text.format("?"), columns={"split": "none"}).labels} == {None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "It is empty"),
        ("a,b\n1,2\n", r"Its columns seem to be: a, b\. .*--image-column"),
        ("image,grade 1,grade 2\na,0,1\n", "line 1: the grade could be in 'grade 1' .* or 'grade 2'"),
        ("image,grade\na,0\nb,1.5\n", "line 3: the grade '1.5' is not on the scale"),
        ("image,grade\na,0\nb,-1\n", "line 3: the grade '-1' is not on the scale"),
        ("image,grade\na,0\nb,mild\n", "line 3: .*--grades"),
        ("image,grade\na,0\nb,1\nc,9\n", "line 4: the grade 9 is off the scale.*--ungradable 9"),
        ("image,grade\na,0\n,1\n", "line 3: the row has a grade but no image"),
        ("image,grade\na,0\nb,1,5\n", "line 3: the row has more cells than the header"),
        ('image,grade,note\na,0,\nb,1,"blurred\nc,1,\n', "line 3: .*quotation mark"),
        ("image,grade,split\na,0,train\nb,1,later\n", "line 3: the split 'later'"),
        ("image,DR,cataract grade\na,0,1\n", "could be in 'DR' .* or 'cataract grade'"),
        ("image,grade\na,1\nb,2\nc,3\n", "may start at 1.*--grades 1,2,3 or"),
        ("image,grade,patient\na,0,7\nb,1,\n", "line 3: no patient is named"),
        ("image,grade\na,2\nb,2\n", "at least two grades"),
    ],
)
def test_an_ambiguous_or_faulty_table_names_the_line_and_the_cause(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text)


@needs_real_data
@pytest.mark.parametrize(
    ("pattern", "counts", "left_out"),
    [
        ("labels/aptos-train.csv", [1805, 370, 999, 193, 295], None),
        ("labels/messidor_data.csv", [1017, 270, 347, 75, 35], "4 ungradable"),
        ("idrid/*/*/a*.csv", [134, 20, 136, 74, 49], None),
    ],
)
def test_the_publishers_tables_are_read_as_they_are(pattern, counts, left_out):
    table = read_label_tables([next(REAL_DATA.glob(pattern))])
    assert [sum(label.grade == grade for label in table.labels) for grade in range(table.num_grades)] == counts
    assert [note[:12] for note in table.notes[1:]] == ([left_out] if left_out else [])


def test_only_the_retinopathys_gradability_counts(read):
    assert pairs(read("image,grade,dme_gradable,dr_gradable\na,0,0,1\nb,1,1,1\nc,1,1,0\n")) == [("a", 0), ("b", 1)]


def test_a_table_without_a_header_keeps_its_first_row(read):
    options = {"columns": {"image": "1", "grade": "2"}, "grades": ["none", "mild"]}
    assert (
        pairs(read("a,mild\nb,none\n", **options))
        == pairs(read("x,y\na,mild\nb,none\n", **options))
        == [("a", 1), ("b", 0)]
    )
