import gc
import gzip
import os
import pickle
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from reading import extra_of, rows_of

from dkmeans import KMeans, read
from dkmeans.inputs.files.csv import cells
from dkmeans.inputs.tables import spool

CLEAN = "no,city,spend,visits\n007,Oslo,1250.5,3\n008,Lima,-80.25,12\n010,Kyoto,42,1007\n"
VALUES = [[1250.5, 3], [-80.25, 12], [42, 1007]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(autouse=True)
def in_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def saved(text, name="t.csv", encoding="utf-8"):
    content = text.encode(encoding)
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return name


FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": GERMAN,
    "quoted decimal commas": CLEAN.replace("1250.5", '"1250,5"').replace("-80.25", '"-80,25"'),
    "digit groups": CLEAN.replace("1250.5", '"1,250.5"').replace("1007", '"1,007"'),
    "German digit groups": GERMAN.replace("1250", "1.250").replace("1007", "1.007"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "line breaks in quotes": CLEAN.replace("Lima", '"Li\n\n""ma"", 1,2"'),
    "apostrophes": CLEAN.replace("Oslo", "'s Gravenhage").replace("Kyoto", "Ta'"),
    "empty rows": "\n" + CLEAN.replace("\n008", "\n\n,,,\n  \n008") + "\n\n",
    "title": "Sales, by customer\nMade 2024\n\n" + CLEAN,
    "padded title": "Sales;;;\n2024;;;\n;;;\n" + GERMAN,
    "title without semicolons": "Sales, north, 2024\n" + GERMAN,
    "separator hint": "sep=;\n" + GERMAN,
    "spaces and case": CLEAN.replace("no,city,spend", " NO,city, Spend ").replace(",3", ", 3 "),
    "row of totals": CLEAN + ",Total,1212.25,1022\n",
    "single quotes": CLEAN.replace("Lima", "'Lima, Peru'").replace("Oslo", "'Oslo'"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "pandas index": "".join(f"{i or ''},{line}" for i, line in enumerate(CLEAN.splitlines(True))),
}


@pytest.mark.parametrize("form", FORMS)
def test_saved_forms_give_the_clean_result(form):
    source = read(saved(FORMS[form]), id="no")
    assert_array_equal(rows_of(source), VALUES)
    assert [name.lower() for name in source.names] == ["spend", "visits"]
    assert extra_of(source, "id") == ["007", "008", "010"]


def test_odd_paths_and_names_stay_text():
    name = "a'); DROP TABLE t; --"
    path = saved(CLEAN.replace("spend", name), "it's [1]*.csv.gz")
    saved(GERMAN.replace("42", "0"), "it's 1.csv.gz")
    assert rows_of(read(path, [name])).ravel().tolist() == [1250.5, -80.25, 42]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1.5,2\n3,4\n", [[1.5, 2], [3, 4]]),
        ("1,5;2,5\n3,5;4,5\n", [[1.5, 2.5], [3.5, 4.5]]),
        ("Oslo,1\nLima,2\n", [[1], [2]]),
        ("0,1\n0.5,2.5\n", [[0.5, 2.5]]),
        ("1,2,3\n4,5,6\n", [[1, 2, 3], [4, 5, 6]]),
        ("0,1\n2,3\n4,5\n", "may be names or data"),
        ("x\n1\n2.5\n", [[1], [2.5]]),
        (" 1.5   2\n   3   4\n", [[1.5, 2], [3, 4]]),
        ("a,b\nTrue,1e3\nfalse,\u22122\n", [[1, 1000], [0, -2]]),
        ('a,b\n"1,234",2\n', "'1,234' in column 'a'.*decimal="),
        ("a,b\nx,1\ny,2\nTotal,7\n", [[1], [2], [7]]),
        ("a,b\n1.234,2\n", [[1.234, 2]]),
        ("a,b\n1,2\n3,oops\n5,6\n", r"t.csv has 'oops' in column 'b' \(data row 2\)"),
        ("a,b\n1,2\n3,oops\n", r"'oops' in column 'b'"),
        ("a,b\n1,?\n2,?\n3,?\n4,1.5\n5,2\n", r"'\?' in column 'b'"),
        ("a,b\n1,$5\n2,$7.50\n", r"'\$5' in column 'b'"),
        ("a;b\n1,5;2\n2.5;3\n", "in column 'a'"),
        ("a;b\n1,234;2\n950;3\n", "'1,234' in column 'a'.*decimal="),
        ("a;b\n1.234;2\n950;3\n", "'1.234' in column 'a'.*decimal="),
        ("x\n1,5\n2,5\n", "separator=';'"),
        ("city,2019,2020\nOslo,1,2\nLima,5,3\n", "header=True"),
        ("a,b\n1,2\n3,4\n5,6,7\n8,9\n", "3 cells in a table of 2 columns: '5,6,7'"),
        ("a,b,c\n1,2\n3,4\n5,6,7\n", "t.csv"),
        ('a,b\n1,x\n2,"y\n3,z\n', "never closed"),
        ("a,a\n1,2\n", "'a' twice"),
        ("a,b\nx,y\n", "no numeric columns"),
        ("a,b\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_each_table_is_read_rightly_or_refused(text, expected):
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            read(saved(text))
    else:
        assert_array_equal(rows_of(saved(text)), expected)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a;b\n1,234;2\n", {"decimal": ","}, [[1.234, 2]]),
        ("a;b\n1,234;2\n", {"decimal": "."}, [[1234, 2]]),
        ("x\n1,5\n2,5\n", {"separator": ";"}, [[1.5], [2.5]]),
        ("x\n1,5\n2,5\n", {"skip_rows": 1}, [[1, 5], [2, 5]]),
        ("2019,2020\n1,5\n", {"header": True}, [[1, 5]]),
        ("2019,2020\n1,5\n", {"header": False}, [[2019, 2020], [1, 5]]),
        ("a,b\n1,2\n3,oops\n", {"columns": ["A"]}, [[1], [3]]),
    ],
)
def test_options_settle_what_is_ambiguous(text, options, expected):
    assert_array_equal(rows_of(read(saved(text), **options)), expected)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_need_their_name(encoding):
    path = saved(CLEAN.replace("Oslo", "Zürich"), encoding=encoding)
    with pytest.raises(ValueError, match=r"t.csv is not utf-8 text.*encoding="):
        read(path)
    assert_array_equal(rows_of(read(path, id="no", encoding=encoding)), VALUES)


def test_weights_missing_values_and_text():
    path = saved("w,kind,doors,x\n2,NA,2,1.5\n1,b,4,NA\n0.5,,more,\n")
    source = read(path, ["x"], weight="w").skipping()
    assert source.left_out == ("w", "kind", "doors")
    assert (rows_of(source).tolist(), extra_of(source, "weights")) == ([[1.5]], [2])
    mixed = read(path, weight="w", numeric=False)
    frame = mixed.graph[mixed.keys[0]]()
    assert frame["kind"].fillna("-").tolist() == ["NA", "b", "-"]
    assert frame["doors"].tolist() == ["2", "4", "more"]
    assert_array_equal(frame["x"], [1.5, np.nan, np.nan])


def test_codes_and_flags_are_categories():
    frame = rows_of(read(saved("zip,member\n01234,True\n99999,False\n"), numeric=False))
    assert frame.to_dict("list") == {"zip": ["01234", "99999"], "member": [True, False]}
    assert frame["member"].dtype == bool


def test_files_are_matched_by_name_whatever_their_dialect():
    saved("a,b,t\n1,2,x\n", "1.csv"), saved("T;B;A\ny;4,5;3\n", "2.csv"), saved("a,b,t\n", "3.csv")
    assert_array_equal(rows_of("*.csv"), [[1, 2], [3, 4.5]])
    for text, fault in [
        ("a,t\n1,x\n", "lacks"),
        ("a,b,t,c\n1,2,x,3\n", "has"),
        ("a,b,t\n1,x,x\n", "has 'x'"),
    ]:
        with pytest.raises(ValueError, match=f"4.csv {fault}"):
            read(["1.csv", saved(text, "4.csv")])


def test_a_truncated_gzip_file_is_named():
    os.truncate(saved(CLEAN * 3, "t.csv.gz"), 60)
    with pytest.raises(OSError, match=r"Cannot read .*t.csv.gz"):
        read("t.csv.gz")


@pytest.fixture
def scratch(monkeypatch, tmp_path):
    """Makes 20,000 rows a large file. Gives the folder for its parsed copy."""
    monkeypatch.setattr(cells, "BATCH_BYTES", 2**14)
    monkeypatch.setattr(spool, "PIECE_BYTES", 2**17)
    with dask.config.set({"dkmeans.scratch": str(tmp_path / "scratch")}):
        yield tmp_path / "scratch"


def long_file(last, separator=","):
    rows = [f"{i:06},{i},,é".replace(",", separator) for i in range(20_000)]
    return saved("\n".join(["no,x,late,t".replace(",", separator), *rows, last]))


@pytest.mark.parametrize(("separator", "last"), [(",", "z,0.5,7,x"), (";", "z;0,5;7;x")])
def test_what_first_appears_late_is_read(scratch, separator, last):
    source = read(long_file(last, separator), id="no")
    assert len(list(scratch.glob("*/*"))) > 3
    assert rows_of(source.skipping()).tolist() == [[0.5, 7]]
    assert rows_of(source.select(["x"])).ravel().tolist() == [*range(20_000), 0.5]


def test_a_late_stray_value_leaves_no_files(scratch):
    with pytest.raises(ValueError, match=r"'1O' in column 'x' \(data row 20,001\)"):
        read(long_file("1,1O,7,x"))
    assert not os.listdir(scratch)


def test_the_parsed_copy_lasts_as_long_as_lazy_labels(scratch):
    source = read(long_file("1,2,3,x"), ["x"])
    model = KMeans(2, init=[[0.0], [19_999.0]], max_iter=1).fit(source)
    probe, labels = pickle.loads(pickle.dumps(source.probe)), model.predict(source)
    expected = model.predict(pd.read_csv("t.csv", usecols=["x"]))
    os.remove("t.csv")
    del source, model
    gc.collect()
    assert_array_equal(labels.compute(), expected)
    del labels
    gc.collect()
    assert not os.listdir(scratch)
    with pytest.raises(FileNotFoundError, match=r"Set dkmeans.scratch"):
        probe()


def test_a_cluster_reads_small_and_large_files(scratch, client):
    assert_array_equal(rows_of(read(saved(CLEAN), id="no")), VALUES)
    assert rows_of(read(long_file("1,2,3,x"), ["x"])).sum() == sum(range(20_000)) + 2


def test_the_parsed_copy_holds_only_the_columns_in_use(scratch):
    header = ",".join(["x", "late", *(f"t{j}" for j in range(20))])
    rows = [f"{i},{'word' if i > 30_000 else ''}" + ",a" * 20 for i in range(40_000)]
    source = read(saved("\n".join([header, *rows])))
    assert source.names == ["x"]
    assert_array_equal(rows_of(source).ravel(), range(40_000))
    assert sum(file.stat().st_size for file in scratch.glob("*/*")) < 40_000 * 8 * 4


def test_the_parsed_copy_may_be_remote(scratch):
    with dask.config.set({"dkmeans.scratch": "memory://scratch"}):
        source = read(long_file("z,2,3,x"), ["x"], id="no")
    assert rows_of(source).sum() == sum(range(20_000)) + 2
    assert extra_of(source, "id")[-2:] == ["019999", "z"]
