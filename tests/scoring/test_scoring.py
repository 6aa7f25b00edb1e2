"""`fastinfer predict`: files as people save them give the clean file's result, or say what is wrong."""

import cProfile
import csv
import gzip
import io
import json
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pytest
from reference import assert_close, normal, randomize, save

import fastinfer
from fastinfer.cli import main
from fastinfer.lowering.feeds import Port
from fastinfer.scoring import results
from fastinfer.scoring.parts import Request
from fastinfer.scoring.sources import read_parts

pd = pytest.importorskip("pandas")
json_records = pytest.importorskip("fastinfer.scoring.json_records")

X = np.array([[1.5, -2, 1234.5], [0.25, 3, 4], [5, 6e-5, -0.5]], "float32")
CLEAN = "a,b,c\n1.5,-2,1234.5\n0.25,3,4\n5,6e-5,-0.5\n"
BARE = CLEAN.removeprefix("a,b,c\n")
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
RECORDS = [dict(zip("abc", row, strict=True)) for row in X.tolist()]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    keras = pytest.importorskip("keras")
    layers = keras.layers
    x, ids = keras.Input((3,), name="x"), keras.Input((None,), name="ids", dtype="int32")
    text, vectorize = (
        keras.Input((1,), name="text", dtype="string"),
        layers.TextVectorization(output_mode="count"),
    )
    vectorize.adapt(["red green", "blue"])

    def echo(shape, dtype):
        x = keras.Input(shape, name="x", dtype=dtype)
        return keras.Model(x, layers.Identity(name="y", dtype=dtype if "float" in dtype else None)(x))

    originals = {
        "echo": keras.Model(x, layers.Identity(name="y")(x)),
        "mixing": keras.Model(x, x - keras.ops.mean(x, axis=0)),
        "two": keras.Model([x, ids], [layers.Dense(1, name="p")(x), layers.Embedding(9, 2, name="q")(ids)]),
        "text": keras.Model(text, vectorize(text)),
        "one": echo((1,), "float32"),
        "ids": echo((None,), "int64"),
        "small ids": echo((1,), "int32"),
        "times": echo((1,), "float64"),
    }
    return {name: save(randomize(x), tmp_path_factory.mktemp(name), "keras") for name, x in originals.items()}


@pytest.fixture
def score(models, tmp_path, capsys):
    """Runs the command. Gives its output, or else the one line of its error."""

    def run(content, *flags, name="in.csv", model="echo"):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(["predict", str(models[model]), str(tmp_path / name), *map(str, flags)])
        output, error = capsys.readouterr()
        assert (status, len(error.splitlines())) in ((0, 0), (1, 1))
        return error or output

    return run


def values(output):
    assert not output.startswith("fastinfer predict:"), output
    return np.loadtxt(io.StringIO(output), "float32", delimiter=",", skiprows=1, ndmin=2)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


SAME_TABLE = {
    "clean": CLEAN,
    "no header": BARE,
    "no last newline": CLEAN.strip(),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "a byte-order mark before a number": "\ufeff" + BARE,
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "decimal commas": GERMAN,
    "decimal commas and no header": GERMAN.removeprefix("a;b;c\n"),
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "thousands": GERMAN.replace("1234,5", "1.234,5"),
    "quoted thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "a separator line": "sep=;\n" + GERMAN,
    "titles": "Report, 2024\nExported by hand\n\n" + CLEAN,
    "a padded title": "Report;;\n;;\n" + GERMAN,
    "a comment and no header": "# three rows, no names\n" + BARE,
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n  \n") + ",,\n,\n",
    "a code page": CLEAN.replace("a,", "größe,").encode("cp1252"),
    "thousands in a code page": GERMAN.replace("1234", "1\xa0234").encode("cp1252"),
    "spaces": CLEAN.replace(",", " "),
    "aligned": "".join("".join(f"{x:>9}" for x in line.split(",")) + "\n" for line in CLEAN.split()),
    "all quoted": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "margins": "".join(f",{line},\n" for line in CLEAN.split()),
    "spaces and a typographic minus": CLEAN.replace(",", " , ").replace(" -", " \u2212"),
    "savetxt": "# a b c\n" + "".join(" ".join(f"{x:.18e}" for x in row) + "\n" for row in X),
}
SAME_JSON = {
    "records": json.dumps(RECORDS, indent=2),
    "keys in another order": json.dumps([RECORDS[0], *(dict(reversed(x.items())) for x in RECORDS[1:])]),
    "lists": json.dumps(X.tolist()),
    "by input name": json.dumps([{"note": None, "x": row} for row in X.tolist()]),
    "columns": json.dumps(dict(zip("abc", X.T.tolist(), strict=True))),
    "instances": json.dumps({"instances": X.tolist()}),
    "wrapped": json.dumps({"count": 3, "rows": RECORDS}),
    "split": json.dumps({"columns": list("abc"), "index": [0, 1, 2], "data": X.tolist()}),
    "numbers as text": json.dumps([RECORDS[0] | {"a": "1.5"}, *RECORDS[1:]]),
    "lines": "\ufeff" + lines(RECORDS).replace("\n", "\r\n\r\n"),
    "one line of rows": lines([RECORDS[:2], RECORDS[2:]]),
    "lines of lists": lines(X.tolist()),
    "UTF-16": json.dumps(RECORDS).encode("utf-16"),
}


@pytest.mark.parametrize("name", SAME_TABLE)
def test_variants_of_a_table(score, name):
    np.testing.assert_array_equal(values(score(SAME_TABLE[name], name="in")), X)


@pytest.mark.parametrize("name", SAME_JSON)
@pytest.mark.parametrize("characters", [3, 1000])
def test_variants_of_json(score, name, characters, monkeypatch):
    monkeypatch.setattr(json_records, "_READ_CHARACTERS", characters)
    np.testing.assert_array_equal(values(score(SAME_JSON[name], name="in")), X)


@pytest.mark.parametrize(
    ("content", "words", "cure", "row"),
    [
        ("a;b;c\n1.234;2;3\n", "row 2, column 'a': '1.234' may be", "--decimal ,", [1234, 2, 3]),
        ("a;b;c\n1,234;2;3\n", "row 2, column 'a': '1,234' may be", "--decimal ,", [1.234, 2, 3]),
        ("a;b;c\n1,5;2.500;3\n", "row 2, column 'b'", "--decimal ,", [1.5, 2500, 3]),
        ("0,1,2\n4,5,6\n", "row 1 ('0', '1', '2') may be a header", "--header", [4, 5, 6]),
        ("1,b,3\n4,5,6\n", "'b' in column 2", "--header", [4, 5, 6]),
        ("Title\n\na,b,c\n\n1,,3\n", "row 5, column 'b': the value is missing", "--missing 7", [1, 7, 3]),
        ("NA,2,3\n4,5,6\n", "row 1, column '1': the value is missing", "--missing nan", [np.nan, 2, 3]),
        ("a,b,c,d\n1,2,3,4\n", "gives it 4 values", "--columns d,A:b", [4, 1, 2]),
        (",0,1,2\n0,4,5,6\n", "gives it 4 values", "--columns 0:2", [4, 5, 6]),
        ("a,b,c\n\u22121,2,3\n".encode("cp932"), "--encoding", "--encoding cp932 --columns b,b,c", [2, 2, 3]),
        ("a,b,c\n,,\n1,2,3\n", "row 2, column 'a': the value is missing", "--missing 7", [7, 7, 7]),
        ("400,410,420\n1,7,3\n", "may be a header", "--header", [1, 7, 3]),
        ("400,411,470\n0.1,0.7,0.3\n", "may be a header", "--header", [0.1, 0.7, 0.3]),
        ("2021,2019,2024\n1,7,3\n", "may be a header", "--header", [1, 7, 3]),
        ("800.5,417.2,633.1\n1,7,3\n2,6,5\n", "may be a header", "--header", [1, 7, 3]),
        ("sample,4,7,9\ns1,5,8,9\n", "may be a header", "--header --columns 4:9", [5, 8, 9]),
        (",4,7,9\n0,5,8,9\n", "may be a header", "--header --columns 4:9", [5, 8, 9]),
        ("x1,x10,x2\n1,10,2\n", "out of order", "--columns x1,x2,x10", [1, 2, 10]),
        ("9,9\n1,2,3\n4,5,6\n", "row 1 has 2 cells", "--skip-rows 1", [1, 2, 3]),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cure(score, content, words, cure, row):
    assert words in score(content)
    np.testing.assert_array_equal(values(score(content, *cure.split()))[0], np.float32(row))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("in.csv", "", "no rows"),
        ("in.csv", ".,.,.\n" + BARE, "may be a header"),
        ("in.csv", "#DIV/0!,#REF!,NA\n" + BARE, "may be a header"),
        ("in.csv", CLEAN + "1,5%,3\n", "row 5, column 'b': '5%' is not a number"),
        ("in.csv", CLEAN + "1,2,3,4\n", "row 5 has 4 cells"),
        ("in.csv", CLEAN + "\n \n1,2,3\n" * 30_000 + "1,x,3\n", "row 90005, column 'b'"),
        ("in.csv", (CLEAN + BARE * 200_000).encode() + b"\xff,1,2\n", "--encoding"),
        ("in.csv", b"\x00\x01\x02\x03\x04" * 4, "fastinfer predict:"),
        ("in.csv", gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged gzip"),
        ("in.json", '[{"a": 1, "b": 2, "c": 3},\n{"a": 1, "b": 2}]', "row 2, column 'c'"),
        ("in.json", "[[1, 2, 3],\n[1, 2, 3]", "line 2 is not valid JSON"),
        ("in.json", '[{"a": 1, "a": 2}]', "'a' appears twice"),
        ("in.json", '{"a": {"0": 1}, "b": {"0": 1}, "c": {"0": 1}}', "orient='records'"),
        ("in.json", '[{"x": [1, 2, 3]}, {"x": [1, 2]}]', "row 2, column 'x'"),
        ("in.json", "[" * 100_000, "not valid JSON"),
        ("in.parquet", b"PAR1" + bytes(20), "no readable Parquet"),
        ("in.npy", b"\x93NUMPY" + bytes(20), "no readable .npy"),
        ("in.npz", b"PK\x03\x04" + bytes(20), "no readable .npz"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files(score, name, content, words):
    assert words in score(content, name=name)


READ_BACK = {
    "csv": lambda path: values(path.read_text()),
    "tsv": lambda path: values(path.read_text().replace("\t", ",")),
    "json": lambda path: np.float32([row["y"] for row in json.loads(path.read_text())]),
    "jsonl": lambda path: np.float32([json.loads(line)["y"] for line in path.read_text().splitlines()]),
    "parquet": lambda path: np.stack(pd.read_parquet(path)["y"]),
    "npy": np.load,
    "npz": lambda path: np.load(path)["y"],
}


@pytest.mark.parametrize("kind", READ_BACK)
def test_each_format_is_written_and_read_in_parts_to_the_bit(score, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "_VALUES_IN_A_PART", 100)
    np.save(tmp_path / "in.npy", x := np.asfortranarray(normal(70, 3)))
    assert score(None, "-o", tmp_path / f"out.{kind}", name="in.npy") == ""
    assert_close(READ_BACK[kind](tmp_path / f"out.{kind}"), x, 0)
    assert_close(values(score(None, name=f"out.{kind}")), x, 0)
    assert score("a,b,c\n", "-o", tmp_path / f"empty.{kind}") == ""


def test_parts_are_made_of_whole_batches(score, models, monkeypatch):
    monkeypatch.setattr(results, "_VALUES_IN_A_PART", 100)
    x = normal(70, 3)
    got = score(pd.DataFrame(x, columns=list("abc")).to_csv(index=False), "--batch-size", 7, model="mixing")
    assert_close(values(got), fastinfer.load(models["mixing"]).predict(x, 7))


def test_several_inputs_and_outputs(score, models, tmp_path):
    ids = np.array([[1, 2], [3, 4], [5, 8]])
    p, q = fastinfer.load(models["two"]).predict([X, ids])
    frame = pd.DataFrame(RECORDS, index=[5, 3, 9]).assign(i=ids[:, 0], j=ids[:, 1], p=["u", "v", "w"])
    frame.to_parquet(tmp_path / "in.parquet")
    flags = ["--columns", "x=a:c", "--columns", "ids=i,j"]
    output = score(None, *flags, "--keep", "p", name="in.parquet", model="two")
    table = pd.read_csv(io.StringIO(output))
    assert list(table) == ["p", "p.1", "q_0_0", "q_0_1", "q_1_0", "q_1_1"]
    assert list(table.pop("p")) == ["u", "v", "w"]
    assert_close(table.to_numpy("float32"), np.hstack([p, q.reshape(3, 4)]))

    np.savez_compressed(tmp_path / "in.npz", ids=ids, x=X)
    score(None, "-o", tmp_path / "out.npz", name="in.npz", model="two")
    assert_close(dict(np.load(tmp_path / "out.npz")), {"p": p, "q": q})
    assert "--columns x=" in score(CLEAN, model="two")
    assert "row 3: " in score(frame.assign(j=[1, 9, 9]).to_csv(), *flags, model="two")


def test_a_row_of_totals_is_no_sample(score):
    table = "id,a,b,c\nu,1,2,3\nv,1,0,1\nTotal,2,2,{}\n"
    assert "row 4, column 'id': this row holds the totals" in score(table.format(4), "--keep", "id")
    assert "Total,2.0,2.0,5.0" in score(table.format(5), "--keep", "id")


def test_a_first_row_like_the_others_is_data(score):
    for content in ("s1,1,2,4\ns2,7,5,6\n", "red,1,2,4\nred,7,5,6\n", ",1,2,4\n,7,5,6\n"):
        assert values(score(content, "--columns", "2:4")).tolist() == [[1, 2, 4], [7, 5, 6]]


def test_a_header_that_lacks_names_costs_no_row(score):
    for header in (",,c", "b,c"):
        assert "row 1 or row 2 may be the header" in score(f"{header}\n{BARE}", "--header")


def test_names_match_in_any_case(score):
    assert values(score("ID,X\n7,1.5\n", model="one")).tolist() == [[1.5]]
    assert values(score('{"ID": 7, "X": 1.5}\n', model="one", name="in.jsonl")).tolist() == [[1.5]]
    assert values(score("X,Y,Z\n1,2,3\n")).tolist() == [[1, 2, 3]]
    assert score("IDS,X\n1,2\n", "--columns", "x=x,x,x", model="two").startswith("p,q_0_0")


def test_one_column_with_decimal_commas(score):
    assert values(score("size\n1,5\n2\n3,25\n", model="one")).tolist() == [[1.5], [2], [3.25]]
    assert "decimal comma" in score("1,5\n3,25\n", model="one")
    assert values(score("1,5\n3,25\n", "--decimal", ",", model="one")).tolist() == [[1.5], [3.25]]
    assert values(score("1,5\n3,25\n", "--columns", "2", model="one")).tolist() == [[5], [25]]
    assert values(score("1 500\n3 250\n", model="one")).tolist() == [[1500], [3250]]


def test_a_code_page_matters_only_for_text_that_is_used(score):
    content = "text,größe,b,c\nx,1,2,3\ngrün,4,5,6\n".encode("cp1252")
    assert values(score(content, "--columns", "b,b,c")).tolist() == [[2, 2, 3], [5, 5, 6]]
    assert "row 3, column 'text': the text is not UTF-8" in score(content, model="text")
    assert "row 3, column 'text': the text is not UTF-8" in score(content, "--keep", "text")
    assert "--encoding" in score(content, "--columns", "größe:c")
    assert "grün,4.0" in score(content, "--keep", "text", "--encoding", "cp1252")


@pytest.fixture(params=[1, 2, 1000])
def read(request, tmp_path):
    """The input array of a file, read in parts of several sizes."""

    def run(content, name="in.csv", shape=(None, 3), dtype="float32", **options):
        if content is not None:
            (tmp_path / name).write_text(content, newline="")
        wanted = Request([Port("x", shape, dtype)], request.param, **options)
        with read_parts(tmp_path / name, None, wanted) as parts:
            arrays = [part.inputs[0] for part in parts]
        assert {len(x) for x in arrays[:-1]} <= {request.param}
        return np.concatenate(arrays).tolist()

    return run


def with_notes(notes, delimiter=","):
    rows = [["a", "b", "c", "note"], *([str(i), "2", "3", notes.get(i, "ok")] for i in range(300))]
    return "".join(delimiter.join(row) + "\n" for row in rows)


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "notes",
    [
        {0: '"call'},
        {250: '"call'},
        {299: '"call'},
        {10: '"call', 280: '"back"'},
        {10: '"call', 280: 'disk 5"'},
        {250: '"', 251: '"'},
    ],
    ids=str,
)
def test_a_stray_quote_never_joins_rows(read, notes, delimiter):
    with pytest.raises(fastinfer.InputError, match=f"row {min(notes) + 2} opens a quote"):
        read(with_notes(notes, delimiter), columns=["a:c"])


def test_quoted_cells_may_hold_anything(read):
    notes = {1: '"two\nlines"', 2: 'disk 5"', 3: '"a, b"', 250: '"a\r\n\r\nb,c,d,e\n"', 251: '"""x"""'}
    assert read(with_notes(notes), columns=["a:c"]) == [[i, 2, 3] for i in range(300)]
    assert len(read(with_notes({5: '"a\n7,8,9,b"'}), columns=["a:c"], is_multiline=True)) == 300


def test_every_record_has_a_row(read):
    a, gap = [1, 2, 3], [9, 9, 9]
    assert read("a,b,c\n,,\n1,2,3\n\nNA,,\n , ,\n1,2,3\n,,\n", missing=9) == [gap, a, gap, gap, a, gap]
    assert read(",,\n1,2,3\n", missing=9) == [gap, a]
    assert read('x\n\n1\n""\n\n2\n', shape=(None, 1), missing=9) == [[9], [1], [9], [9], [2]]
    assert read("x\na\n\nb\n\n", shape=(None, 1), dtype="string") == [[b"a"], [b""], [b"b"]]
    row = dict(zip("abc", a, strict=True))
    assert read(lines([row, {}, None, row]) + "\n", "in.jsonl", missing=9) == [a, gap, gap, a]
    assert read(lines([[None] * 3, [None] * 3, a]), "in.jsonl", missing=9) == [gap, gap, a]
    with pytest.raises(fastinfer.InputError, match="row 3, column 'x': the value is missing"):
        read("x\n1\n\n2\n", shape=(None, 1))
    with pytest.raises(fastinfer.InputError, match="row 2 has"):
        read(lines([a, [1, 2]]), "in.jsonl", missing=9)


ID = 2**62 + 1


@pytest.mark.parametrize(
    ("cell", "value"),
    [("-1", -1), ("null", ID + 2), ("NaN", ID + 2), (f"{ID}.0", ID), ("5.0", 5), ("1e3", 1000)],
)
def test_ids_keep_their_digits_whatever_their_neighbours(read, cell, value):
    cells, options = [ID, cell, ID, cell, cell, ID], {"shape": (None, 1), "dtype": "int64", "missing": ID + 2}
    for name, form in [("in.csv", "{}"), ("in.jsonl", '{{"x": {}}}'), ("in.jsonl", '{{"x": [{}]}}')]:
        content = "x\n" * (name == "in.csv") + "".join(form.format(x) + "\n" for x in cells)
        assert read(content, name, **options) == [[ID if x is ID else value] for x in cells]


def test_ids_in_parquet_keep_their_digits(read, tmp_path):
    columns = {"a": pd.array([ID, None, 1], "Int64"), "b": [1.0, np.nan, 2], "c": [Decimal(ID), None, None]}
    pd.DataFrame(columns).to_parquet(tmp_path / "in.parquet", row_group_size=1)
    assert read(None, "in.parquet", dtype="int64", missing=0) == [[ID, 1, ID], [0, 0, 0], [1, 2, 0]]


@pytest.mark.parametrize("wrong", [2**31, -(2.0**31) - 1, np.nan])
def test_an_array_with_a_number_that_the_integers_cannot_hold(score, tmp_path, wrong):
    np.save(tmp_path / "in.npy", [[2**31 - 1], [wrong]])
    assert "row 2, input 'x'" in score(None, name="in.npy", model="small ids")
    np.save(tmp_path / "in.npy", [[2**31 - 0.5], [-(2**31) - 0.5]])
    assert score(None, name="in.npy", model="small ids").split()[1:] == [str(2**31 - 1), str(-(2**31))]


def test_the_command_keeps_integers_and_float64(score):
    assert score(f"a,b\n{ID},-1\n,2.0\n", "--missing", ID, model="ids").split()[1:] == [f"{ID},-1", f"{ID},2"]
    assert "row 3, column 'x': the number is out of range" in score(f"x\n1\n{2**31}\n", model="small ids")
    assert "nan is no int32" in score("x\n1\nNA\n", "--missing", "nan", model="small ids")
    assert "'0x10' is not a number" in score("x\n1\n0x10\n", model="small ids")
    times = ["1700000000.125", "1700000001.0", "17000000001.0", "1e+300"]
    for name in ("in.csv", "in.jsonl"):
        got = score("\n".join(times), name=name, model="times").split()[1:]
        assert list(map(float, got)) == list(map(float, times))


def test_keys_in_different_orders_need_columns(score):
    for rows in ([dict(reversed(RECORDS[0].items())), *RECORDS[1:]], [{"z": 1, "a": 2}, {"z": 1, "b": 2}]):
        assert "different orders" in score(lines(rows), "--missing", 0, name="in.jsonl")
    sparse = [{"z": 1, "a": 3}, {"z": 4, "m": 5, "a": 6}]
    assert values(score(lines(sparse), "--missing", 0, name="in.jsonl")).tolist() == [[1, 0, 3], [4, 5, 6]]


def test_a_wide_table_takes_no_call_for_each_column(tmp_path):
    width = 20_000
    (tmp_path / "in.csv").write_text((",".join(["1.5"] * width) + "\n") * 30)
    with read_parts(tmp_path / "in.csv", None, Request([Port("x", (None, width), "float32")], 10)) as parts:
        next(parts)
        with cProfile.Profile() as profile:
            assert [part.inputs[0].shape for part in parts] == [(10, width)] * 2
    assert sum(entry.callcount for entry in profile.getstats()) < width


def test_text_inputs(score, models):
    texts = ["red, red", "blue\ngreen", "7"]
    want = fastinfer.load(models["text"]).predict(np.array(texts)).astype("float32")
    assert_close(values(score(pd.DataFrame({"text": texts}).to_csv(index=False), model="text")), want)
    assert "--no-header" in score("red\n", model="text") and "--no-header" in score(
        "red\nblue\n", model="text"
    )


def test_kept_text_is_unchanged_but_never_a_formula(score, tmp_path):
    harmless, formulas = ["007", "-1.5", "é, ü\r!", "", "1e400"], ["=1+1", "+a", "-1+2", "@x", " =1", "\tx"]
    content = pd.DataFrame({"=id": harmless + formulas, "a": 1, "b": 2, "c": 3}).to_csv(
        index=False, quoting=1
    )
    rows = csv.reader(io.StringIO(score(content, "--keep", "=id"), newline=""))
    assert [row[0] for row in rows] == ["'=id", *harmless, *(f"'{cell}" for cell in formulas)]
    score(content, "--keep", "=id", "-o", tmp_path / "out.parquet")
    assert list(pd.read_parquet(tmp_path / "out.parquet")["=id"]) == harmless + formulas


def test_a_failure_leaves_the_output_as_it_was(score, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "_VALUES_IN_A_PART", 6)
    (tmp_path / "out.csv").write_text("precious")
    assert "row 5" in score(CLEAN + "1,x,3\n", "-o", tmp_path / "out.csv")
    assert "would replace" in score(CLEAN, "-o", tmp_path / "in.csv")
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {"out.csv": "precious", "in.csv": CLEAN}


def test_standard_input(models):
    command = [sys.executable, "-m", "fastinfer", "predict", models["echo"], "-"]
    assert_close(values(subprocess.check_output(command, input=GERMAN, text=True)), X, 0)
