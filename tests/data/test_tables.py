import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shohin.data.opening import Opener
from shohin.errors import InputError
from tests.training.support import everything, examples, feed, write_photos

HEADER = "length,width,label\n"
ROWS = "1.5,-2,ant\n0.25,3e2,bee\n7,0.5,cicada\n1234.5,8,ant\n"
CLEAN = HEADER + ROWS
X = np.array([[1.5, -2], [0.25, 300], [7, 0.5], [1234.5, 8]], np.float32)
Y = [0, 1, 2, 0]
NUMBERED = ROWS.replace("ant", "0").replace("bee", "1").replace("cicada", "2.0")


def saved(folder, contents, name="data.csv"):
    (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return folder / name


def by_line(change):
    return "".join(change(line) + "\n" for line in CLEAN.splitlines())


FORMS = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows-1252": CLEAN.replace("length", "Länge in µm").encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": by_line(
        lambda line: ",".join(f'"{cell}"' for cell in line.replace(".", "_").split(","))
    ).replace("_", ","),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Insects of 2024\n\n" + CLEAN,
    "padded title": "Insects,,\nExported,2024,\n,,\n" + CLEAN,
    "comment": "# measured in mm\n" + CLEAN,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "spaces": by_line(lambda line: f" {line.replace(',', ' , ')}\u00a0"),
    "case": HEADER.upper() + ROWS.replace("8,ant", "8,ANT"),
    "trailing commas": by_line(lambda line: line + ",,"),
    "leading commas": by_line(lambda line: "," + line),
    "label first": by_line(lambda line: ",".join(np.roll(line.split(","), 1))),
    "remarks": CLEAN.replace("label", "label,Remarks").replace("bee", "bee,checked"),
    "full stop": CLEAN.replace("8,ant", "8,ant."),
    "remarks and another heading": CLEAN.replace("label", "kind,Notes").replace("bee", "bee,seen"),
    "other heading": CLEAN.replace("label", "species"),
    "no header": ROWS,
    "title and no header": "Insects\n" + ROWS,
    "class numbers": HEADER + NUMBERED,
    "class numbers and no header": NUMBERED,
    "numbered headings": "0,1,label\n" + ROWS,
    "pandas index": "," + HEADER + "".join(f"{n},{r}\n" for n, r in enumerate(ROWS.split())),
    "identifiers": "Id," + HEADER + "".join(f"{n},{r}\n" for n, r in enumerate(ROWS.split())),
    "coordinates": "x,y,species\n" + ROWS,
    "numpy.savetxt": "# length width label\n" + NUMBERED.replace(",", "  ").replace("2.0", "2e+00"),
    "joined files": CLEAN.replace("7,", HEADER + "7,"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_reads_like_the_clean_one(tmp_path, form):
    x, y = everything(saved(tmp_path, FORMS[form]), feed(2))
    assert_array_equal(x, X)
    assert y.tolist() == Y


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (CLEAN.replace("0.25", ""), "line 3, column 'length': expected a number, but the cell is"),
        (CLEAN.replace("1.5", "n/a"), "line 2, column 'length': expected a number, found 'n/a'"),
        (ROWS.replace("1.5", "n/a"), "line 1, column 1: expected a number"),
        (CLEAN.replace("bee", ""), "line 3, column 'label': the label is missing"),
        (CLEAN.replace("0.25", "0,25"), "line 3: expected 3 cells, found 4"),
        (CLEAN.replace("1234.5", '"1,234"'), "line 5, column 'length' has 1,234.*thousands sep"),
        (HEADER + '"1,234",5,ant\n6,7,bee\n', "line 2.*decimal mark or a thousands separator"),
        (CLEAN.replace("1234.5", "1,065"), "line 5.*if 1,065 is one number.*thousands"),
        (CLEAN + "Source: the lab\n", "line 6 has only 'Source: the lab'"),
        (HEADER + "mm,(g),\n" + ROWS, r"line 2 is a row of units .*mm, \(g\)"),
        ("a,b,kind\nmm,kg,name\n" + ROWS, "line 2 is a row of units"),
        (HEADER + "millimetres,grams,\n" + ROWS, "line 2 is a row of units"),
        (HEADER + "1,12%,ant\n2,7.5%,bee\n", "line 2, column 'width'.*'12%'; save percentages"),
        ("a,b,kind\n1,12 %,ant\n2,7 %,bee\n", "line 2, column 'b'.*percentages"),
        (HEADER + "1,12 mm,ant\n2,7 mm,bee\n", "column 'width'.*no unit"),
        (HEADER + "1,2,1\n3,4,2\n5,6,3\n", "line 4.*numbered from 1, subtract 1"),
        (CLEAN + "1243.25,306.5,Total\n", "line 6: the row 'Total' is a total"),
        (CLEAN + "Grand total,306.5,\n", "line 6: the row 'Grand total' is a total"),
        (CLEAN + "311,77,Average\n", "line 6: the row 'Average'"),
        (CLEAN.replace("7,", "1,1,bee Total\n7,"), "line 4: the row 'bee Total'"),
        (CLEAN + "1243.25,306.5,Yhteensä\n", "line 6: this row is a total"),
        (HEADER + NUMBERED.replace(",1\n", ",7\n"), "line 3: the label 7 is out of range"),
        ("1,2,0\n0,3,1\n", "cannot tell which column is the label"),
        ("a,b,c,label\n1,2,3,0\n", "takes 2 features, but .* has 3, in columns 'a', 'b', 'c'"),
        ("town,a,b,price\nYork,1,2,3.5\n", "the label is 'town', which the option"),
        ("x,y,speed\n1,2,3.5\n4,5,6.5\n", "cannot tell which column is the label"),
        ("a;b;target\n1;2;1.181,8\n3;4;2.320,5\n", "line 2, column 'target'.*thousands"),
        ('a,b,target\n1,2,"$1,181"\n3,4,"$2,320"\n', "line 2, column 'target'.*thousands"),
        ("version https://git-lfs.github.com/spec/v1\nsize 12\n", "Git LFS pointer"),
        (HEADER, "no rows of data"),
        ("", "is empty"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_line(tmp_path, contents, message):
    with pytest.raises(InputError, match=message):
        examples(saved(tmp_path, contents), feed(2))


@pytest.mark.parametrize(
    ("header", "labels"),
    [("0,1,2,3", "01"), ("0,1,2,0", "01"), ("0,1,2,kind", "ab"), (",0,1,2,3", "01")],
)
def test_the_numbers_that_pandas_gives_columns_are_no_sample(tmp_path, header, labels):
    rows = [f"{n}," * header.startswith(",") + f"{n}.5,1.5,2.5,{labels[n]}" for n in range(2)]
    x, y = everything(saved(tmp_path, "\n".join([header, *rows])), feed(3))
    assert (x.tolist(), y.tolist()) == ([[0.5, 1.5, 2.5], [1.5, 1.5, 2.5]], [0, 1])


def test_a_first_sample_may_count_from_zero(tmp_path):
    for rows in ("0,1,2,a\n5,6,7,b\n5,6,7,a\n", "0,1,2,0\n5,6,7,1\n5,6,7,0\n"):
        assert len(examples(saved(tmp_path, rows), feed(3), columns=["4"])) == 3


def test_likely_slips_are_warned_of(tmp_path, caplog):
    rows = "1,2,ant\n3,4,bee\n" * 4 + "5,6,bea\n"
    examples(saved(tmp_path, "id,width,label\n" + rows), feed(2))
    assert "taking column 'id' as a feature" in caplog.text
    assert "line 10: no other sample has the label 'bea'" in caplog.text


def test_label_columns_can_be_named_or_numbered(tmp_path):
    path = saved(tmp_path, "a,b,c\n1,2,3\n4,5,6\n")
    x, y = everything(path, feed(1), loss="mse", outputs=2, columns=["C", "1"])
    assert (x.tolist(), y.tolist()) == ([[2], [5]], [[3, 1], [6, 4]])
    with pytest.raises(InputError, match="no column 'd'; its columns are 'a', 'b', 'c'"):
        examples(path, feed(2), columns=["d"])


def test_validation_columns_are_matched_by_heading(tmp_path):
    opener = Opener([feed(2)], True, (3,), feature_order=("width", "length"))
    records, _ = opener.open(saved(tmp_path, CLEAN))
    assert records.read(0)[0][0].tolist() == [-2, 1.5]
    with pytest.raises(InputError, match=r"lacks the column 'width'.*has 'height'"):
        opener.open(saved(tmp_path, CLEAN.replace("width", "height")))
    wider = "LENGTH,age, Width ,label\n1.5,9,-2,ant\n"
    assert opener.open(saved(tmp_path, wider))[0].read(0)[0][0].tolist() == [-2, 1.5]


def test_a_class_may_be_called_total(tmp_path):
    rows = "1,2,date\n3,4,total\n5,6,average\n" * 2
    assert everything(saved(tmp_path, HEADER + rows), feed(2))[1].tolist() == [1, 2, 0] * 2


@pytest.mark.parametrize("header", ["", "file,colour\n"])
def test_a_table_of_image_paths_equals_the_folders(tmp_path, header):
    photos = write_photos(tmp_path / "photos", count=1)
    rows = "photos/blue/0.png,blue\nphotos\\green\\0.png,green\nphotos/red/0.png,red\n"
    table = saved(tmp_path, header + rows)
    assert examples(table, feed(3, 8, 8)).digest == examples(photos, feed(3, 8, 8)).digest
    (photos / "red" / "0.png").unlink()
    with pytest.raises(InputError, match=f"line {3 + bool(header)}: cannot read the image"):
        examples(table, feed(3, 8, 8))
