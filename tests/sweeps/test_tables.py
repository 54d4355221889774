"""Tables as programs save them give the same rows, or a message that names the cause."""

import io
import re

import pandas
import pytest

from batchctl.errors import Invalid
from batchctl.inputs.each_row import Table

ROWS = [{"model": "größer, v2", "id": "007", "lr": "1,5"}, {"model": 'two\n"lines"', "id": "", "lr": "2"}]
COMMAS = 'model,id,lr\n"größer, v2",007,"1,5"\n"two\n""lines""",,2\n'
SEMICOLONS = 'model;id;lr\ngrößer, v2;007;1,5\n"two\n""lines""";;2\n'


def read(tmp_path, content):
    path, warnings = tmp_path / "runs.csv", []
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(Table(path, warnings.append).rows()), warnings


def by_pandas(**options):
    pandas.DataFrame(ROWS).to_csv(file := io.BytesIO(), **options)
    return file.getvalue()


SAVED = {
    "plain": COMMAS.rstrip(),
    "Excel, CSV UTF-8": "\ufeff" + COMMAS.replace("\n", "\r\n"),
    "Excel in German": SEMICOLONS.replace("\n", "\r\n") + ";;\r\n;;\r\n",
    "Excel, Unicode text": SEMICOLONS.replace(";", "\t").replace("\n", "\r\n").encode("utf-16"),
    "Excel for Macintosh": COMMAS.replace("\n", "\r"),
    "Excel's hint": "sep=|\n" + SEMICOLONS.replace(";", "|"),
    "empty rows and columns": ',,,,\n,model,id,lr,\n\n,"größer, v2",007,"1,5",\n,,,,\n,"two\n""lines""",,2,\n',
    "pandas": by_pandas(),
    "pandas, all quoted": by_pandas(index=False, quoting=1, sep=";", encoding="utf-8-sig"),
    "by hand": 'model, id, lr\n"größer, v2", 007, "1,5"\n"two\n""lines""", , 2\n',
    "JSON Lines": pandas.DataFrame(ROWS).to_json(orient="records", lines=True) + "\n",
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_table_gives_its_cells_as_they_are(tmp_path, content):
    assert read(tmp_path, content) == (ROWS, [])


def test_a_sheet_as_libreoffice_saves_it(tmp_path):
    saved = '"Runs of März, 2027";;;\n;;;\n"model";"id";"lr";"note"\n"a";"007";"1,5";"b ""c""\nd"\n;;;\n"e";"8";2.5;\n'
    rows, _ = read(tmp_path, saved)
    assert [list(row.values()) for row in rows] == [["a", "007", "1,5", 'b "c"\nd'], ["e", "8", "2.5", ""]]


@pytest.mark.parametrize("table", [COMMAS, SEMICOLONS], ids=["commas", "semicolons"])
@pytest.mark.parametrize(
    "title", ["Runs\n", "Runs,,\n,,\n", "Runs, March\n\n", "Runs of March\nExported:,2030-01-31\n\n", '"Two\nlines"\n']
)
def test_a_title_is_left_out_with_a_warning(tmp_path, title, table):
    rows, [warning] = read(tmp_path, (title if table is COMMAS else title.replace(",,", ";;")) + table)
    assert rows == ROWS
    assert f"is on line {title.count(chr(10)) + 1}" in warning


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("lr\n1,5\n2,5\n", [{"lr": "1,5"}, {"lr": "2,5"}]),
        ('text\na b\n"c, d"\n', [{"text": "a b"}, {"text": "c, d"}]),
        ("model\n\nsmall\nlarge\n", [{"model": "small"}, {"model": "large"}]),
        ("My runs\n\nmodel\nsmall\n", [{"model": "small"}]),
        (",model\n0,small\n", [{"model": "small"}]),
        ("Runs, March\n\na,b\n1,2\n", [{"a": "1", "b": "2"}]),
        ("a,b\n\nx,y\n\nz,w\n", [{"a": "x", "b": "y"}, {"a": "z", "b": "w"}]),
        ("a,b\n1,\n2,\n", [{"a": "1", "b": ""}, {"a": "2", "b": ""}]),
        ("a,b\n x ,c;d\n", [{"a": " x ", "b": "c;d"}]),
        ('{"a": 1.10, "b": [1, "x"]}\n{"a": null, "c": true}', [{"a": "1.10", "b": '[1,"x"]'}, {"a": "", "c": "true"}]),
    ],
)
def test_small_tables(tmp_path, content, rows):
    assert read(tmp_path, content)[0] == rows


def test_units_and_totals_are_pointed_out(tmp_path):
    _, [units] = read(tmp_path, "model;lr\n;[1/s]\na;0,5\nsum;1\n")
    _, [totals] = read(tmp_path, "model;lr\na;none\nb;1\nTotal;1\n")
    assert re.match(r"line 2 .* looks like units", units)
    assert re.match(r"line 4 .* looks like totals", totals)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (COMMAS.encode("cp1252"), "line 2 .* is not UTF-8"),
        (COMMAS.encode("utf-16-le"), "line 1 .* save the table as UTF-8"),
        (b"PK\x03\x04\x14\x00", r"a workbook, such as \.xlsx"),
        ("", "is empty"),
        ("a,b\n,\n", "has no row below its header"),
        ("a,b,a\n1,2,3\n", "two columns named 'a'"),
        ("a,b\n1\0,2\n", "line 2 .* holds a NUL character"),
        ("```csv\na,b\n1,2\n```\n", "starts with a Markdown code fence"),
        ("a,,c\n1,2,3\n", "line 2 .* column 2, which has no name"),
        ("a,b\n1,2\n1,2,3\n", "line 3 .* has 3 cells, and the header has 2"),
        ("a,b\nx,y,z\np,q,r\n", "line 2 .* has 3 cells"),
        ("a,b\n1,2\nTotal\n", "line 3 .* has 1 cell,"),
        ("a,b\n1,2\na,b\n", "line 3 .* repeats the header"),
        ('a,b\n1,"2\n3,4\n', "line 2 .*a quote is never closed"),
        ("Runs\nlearning rate,b\n1,2\n", "line 2 .* 'learning rate' cannot name a parameter"),
        ("model name;b\nx;y\nz;w\n", "'model name' cannot name a parameter"),
        ("text\nhello, you two\nand, so on\n", "line 2 .* cannot name a parameter"),
        ("1,2\n3,4\n", "line 1 .* cannot name a parameter"),
        ("PATH,b\n1,2\n", "'PATH' cannot name a parameter"),
        ('{"a": 1}\n{"a": \n', "line 2 .* is not JSON"),
        ('[{"a": 1}]', "line 1 .* is not a JSON object"),
    ],
)
def test_a_table_that_cannot_be_read_for_sure_is_refused(tmp_path, content, cause):
    with pytest.raises(Invalid, match=cause):
        read(tmp_path, content)
