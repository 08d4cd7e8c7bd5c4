"""Files as people save them give the clean file's rows, or a message with the cause and the line."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tritonq import InvalidInput
from tritonq.cli.lines import from_metadata, to_runs
from tritonq.cli.reading import read_file
from tritonq.cli.reading.source import LABELS, Hints, Target

TEXT, WEIGHT = Target("TEXT", "BYTES", (1,)), Target("NET_WEIGHT", "FP32", (1,))
BOTH, ANY_WIDTH, PAIR = [TEXT, WEIGHT], [Target("X", "FP32", (-1,))], [Target("X", "FP32", (2,))]
CLEAN = 'id,TEXT,NET_WEIGHT\n1,"café, 007",1234.5\n2,"say ""hi""",-2\n'
ROWS = {"TEXT": [["café, 007"], ['say "hi"']], "NET_WEIGHT": [[1234.5], [-2]]}
SEMICOLONS = 'id;TEXT;NET_WEIGHT\n1;café, 007;1234,5\n2;"say ""hi""";-2\n'
with_one_folder = settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def read(tmp_path):
    def read(name, content, targets=BOTH, **hints):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_file(path, targets, Hints(**hints))

    return read


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        *((CLEAN.encode(name), [2, 3]) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        *((CLEAN.replace("\n", end), [2, 3]) for end in ("\r\n", "\r", "\r\r\n", ",,\n")),
        (CLEAN.rstrip(), [2, 3]),
        (CLEAN + "Total,,1232.5\n", [2, 3]),
        (CLEAN + "\x1a", [2, 3]),
        (SEMICOLONS, [2, 3]),
        (SEMICOLONS.replace(";", "\t"), [2, 3]),
        (SEMICOLONS.replace("1234,5", "1.234,5").replace("-2", "\N{MINUS SIGN}2"), [2, 3]),
        (SEMICOLONS.replace("1234,5", "1\xa0234,50"), [2, 3]),
        (CLEAN.replace("1234.5", '"1,234.5"'), [2, 3]),
        ("sep=;\n" + SEMICOLONS, [3, 4]),
        ('"Weights, March\nExported by us,,\n\n' + CLEAN, [5, 6]),
        (CLEAN.replace("\n", "\n\n  \n,,\n"), [5, 9]),
        (CLEAN.replace("TEXT,NET_WEIGHT", "text,Net weight "), [2, 3]),
        ('id, TEXT, NET_WEIGHT\n1, "café, 007", 1234.5\n2, "say ""hi""", -2\n', [2, 3]),
        (CLEAN.replace("\n2,", "\n\ufeffid,TEXT,NET_WEIGHT\n2,"), [2, 4]),
        (CLEAN.replace("\n1,", '\n"1\n1",'), [2, 4]),
    ],
)
def test_a_table_gives_the_clean_files_rows_and_their_lines(read, content, lines):
    contents = read("rows.CSV", content)
    assert (contents.inputs, contents.lines) == (ROWS, lines)


@pytest.mark.parametrize(
    ("name", "content", "targets", "hints", "rows"),
    [
        ("a.csv", "Pets\n\ntext\na cat, asleep\n007\n", [TEXT], {}, [["a cat, asleep"], ["007"]]),
        ("a.csv", "id,note\n1, as is \n2,\n", [TEXT], {"columns": ["note"]}, [[" as is "], [""]]),
        ("a.csv", "text\ncafé".encode("cp1252"), [TEXT], {"encoding": "cp1252"}, [["café"]]),
        ("a.csv", "1,cat\n2,dog", [TEXT], {"header_line": 0, "columns": ["2"]}, [["cat"], ["dog"]]),
        ("a.tsv", 'id\ttext\n1\t"Hi" he said\n2\tbye', [TEXT], {}, [['"Hi" he said'], ["bye"]]),
        ("a.csv", "text,n\na,1\nb,1\ntotal,1\n", [TEXT], {}, [["a"], ["b"], ["total"]]),
        ("a.csv", "weight\n1,5\n2\n", [WEIGHT], {}, [[1.5], [2]]),
        ("a.csv", "Title,\na,b\n1,2\n", PAIR, {}, [[1, 2]]),
        ("a.csv", "1.5,2\n3,4e1\n", ANY_WIDTH, {}, [[1.5, 2], [3, 40]]),
        ("a.csv", "1,5;2\n3;4,25\n", ANY_WIDTH, {}, [[1.5, 2], [3, 4.25]]),
        ("a.csv", "id,b,a\n9,1,2\n", ANY_WIDTH, {"columns": ["x=A,b"]}, [[2, 1]]),
        ("a.csv", "Features\n,f1,f2\n0,1,2\n", ANY_WIDTH, {"columns": ["f*"]}, [[1, 2]]),
        ("a.csv", 'X\n"[1, 2]"\n[3]\n', ANY_WIDTH, {}, [[1, 2], [3]]),
        ("a.csv", "a;b\n1.234;2\n", PAIR, {"decimal": ","}, [[1234, 2]]),
        ("a.csv", "a;b\n1.234;2,5\n", PAIR, {}, [[1234, 2.5]]),
        ("a.csv", "a,b\n1.234,2\n", PAIR, {}, [[1.234, 2]]),
        ("a.csv", "a,b,c,d\n1,2,3,4", [Target("X", "FP32", (2, 2))], {}, [[[1, 2], [3, 4]]]),
        ("a.csv", f"n\n{2**64 - 1}", [Target("N", "UINT64", ())], {}, [2**64 - 1]),
        ("a.csv", "on\nTRUE\nno\n1", [Target("ON", "BOOL", ())], {}, [True, False, 1]),
        ("a.txt", " a\u2028b \r\n\r\n# c\r\n".encode("utf-16"), [TEXT], {}, [[" a\u2028b "], ["# c"]]),
        ("a.txt", "# x y\n1 2\t3\n4,5\n", ANY_WIDTH, {}, [[1, 2, 3], [4.5]]),
        ("a.txt", "1, 2\n3.5,4\n", ANY_WIDTH, {}, [[1, 2], [3.5, 4]]),
        ("a.txt", "1,5\n", [WEIGHT], {}, [[1.5]]),
        ("a.txt", "1,5\n", PAIR, {}, [[1, 5]]),
        (
            "a.jsonl",
            '\ufeff{"id": 1, "Text": "a"}\r\n\n"b"\n{"b64": "/w=="}',
            [TEXT],
            {},
            [["a"], ["b"], [b"\xff"]],
        ),
        ("a.ndjson", '[1, "Infinity"]\n3', ANY_WIDTH, {}, [[1, np.inf], [3]]),
        ("a.jsonl", '{"b": 1, "a": 2}\n{"a": 3, "b": 4}', PAIR, {"columns": ["a,b"]}, [[2, 1], [3, 4]]),
    ],
)
def test_one_input_is_read(read, name, content, targets, hints, rows):
    assert read(name, content, targets, **hints).inputs == {targets[0].name: rows}


@pytest.mark.parametrize(
    ("name", "content", "targets", "message"),
    [
        ("a.csv", CLEAN.encode("cp1252"), BOTH, "line 2 is not UTF-8.*--encoding cp1252"),
        ("a.csv", CLEAN.replace("-2", "n/a"), BOTH, "line 3, column 'NET_WEIGHT': 'n/a' is not"),
        ("a.csv", CLEAN.replace("-2", ""), BOTH, "line 3, column 'NET_WEIGHT': it is empty"),
        ("a.csv", CLEAN.replace("-2", "1e999"), BOTH, "line 3.*'1e999' is not"),
        ("a.csv", CLEAN.replace("-2", "1_0"), BOTH, "line 3.*'1_0' is not"),
        ("a.csv", CLEAN.replace("-2", '"2,5"'), BOTH, "line 3.*since line 2 has a decimal point"),
        ("a.csv", CLEAN.replace("1234.5", "1234,5"), BOTH, "line 2 has 4 cells"),
        ("a.csv", CLEAN + "Total\n", BOTH, "line 4 has 1 cell,"),
        ("a.csv", CLEAN + '3,"open,1\n4,b,2\n', BOTH, "line 4 has a quote"),
        ("a.csv", CLEAN.replace("TEXT", "txet"), BOTH, "line 1: no column 'TEXT'.*'txet'.*--column TEXT="),
        ("a.csv", CLEAN.replace("id", "TEXT"), BOTH, "2 columns are named 'TEXT'"),
        ("a.csv", 'a,b\n"1,234",2\n', PAIR, "line 2: '1,234' may be 1234 or 1.234.*--decimal"),
        ("a.csv", "a;b\n1.234;2\n", PAIR, "line 2: '1.234' may be"),
        ("a.csv", "id,a\n1,2\n", ANY_WIDTH, r"all with 'X=\*'"),
        ("a.csv", "1,?\n3,4\n", PAIR, "line 1: no column"),
        ("a.csv", "id,word\n1,text\n2,cat\n", [TEXT], "line 1: no column 'TEXT'"),
        ("a.csv", "word\ndog\ntext\ncat\n", [TEXT], "line 1: no column 'TEXT'"),
        ("a.txt", "a\nb\0\n", [TEXT], "line 2 has a NUL"),
        ("a.jsonl", '[\n{"TEXT": "a"}\n]', [TEXT], "line 1: .*jq -c"),
        ("a.csv", "0,1\n3,4\n", PAIR, "line 1 may be column numbers or a row"),
        ("a.csv", "a cat\na dog\n", [TEXT], "--header-line N, or 0"),
        ("a.csv", "TEXT\n\n", [TEXT], "no rows"),
        ("a.csv", "", BOTH, "no rows"),
        ("a.csv", b"PK\x03\x04...", BOTH, "save the sheet as CSV"),
        ("a.txt", "2\n1,5\n", ANY_WIDTH, "line 2: '1,5' may be two numbers or one"),
        ("a.txt", "a\n", BOTH, "the model takes 'TEXT', 'NET_WEIGHT'"),
        ("a.jsonl", '"a"\n\n{"TEXT": "b"', [TEXT], "line 3: not JSON at character 13"),
        ("a.jsonl", '{"TEXT": null}', [TEXT], "line 1: null"),
        ("a.jsonl", '{"TEXT": "a", "TEXT": "b"}', [TEXT], "line 1: .*same key twice"),
        ("a.jsonl", '[{"TEXT": "a"}]', [TEXT], "line 1: .*a line of its own"),
        ("a.jsonl", '{"a": 1}\n{"b": 1}', [], r"line 2: it gives the inputs \['b'\]"),
        ("a.jsonl", '[1]\n["2"]', PAIR, "line 2: '2' is text"),
        ("a.jsonl", "[1e999]", PAIR, "line 1: 1e999 is too large"),
        pytest.param("a.jsonl", "[" * 100_000, PAIR, "nested too deep", id="deep"),
        pytest.param("a.npy", saved(np.save, np.ones(99))[:-8], PAIR, "cut short", id="cut npy"),
        pytest.param("a.npz", saved(np.savez, X=np.ones(99))[:-8], PAIR, "cut short", id="cut npz"),
        pytest.param("a.npz", saved(np.savez, Z=[1]), PAIR, "no array 'X' among 'Z'", id="other name"),
        ("a.npy", "1,2", PAIR, "no .npy or .npz file"),
        ("a.dat", "1,2", PAIR, "--format"),
    ],
)
def test_a_fault_is_named_with_its_line(read, name, content, targets, message):
    with pytest.raises(InvalidInput, match=f"{name}: .*{message}"):
        read(name, content, targets)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        "Привет, world\nand you\n",  # json.detect_encoding takes this for UTF-8,
        "一二三\na cat and a dog\n",  # and this for the other byte order.
        '{"t": "ab"}\n',  # chardet takes this for the other byte order,
        "~{ x ~}",  # and charset-normalizer misreads this.
        "1\n",
    ],
)
def test_utf_16_with_no_mark_is_read(read, text, encoding):
    assert read("a.txt", text.encode(encoding), [TEXT]).inputs == {"TEXT": [[x] for x in text.splitlines()]}


@pytest.mark.parametrize("given", [None, "cp1252"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_mark_decides_the_encoding_whatever_the_option_says(read, encoding, given):
    content = "\ufeff一 é\nЯ".encode(encoding)
    assert read("a.txt", content, [TEXT], encoding=given).inputs == {"TEXT": [["一 é"], ["Я"]]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("café, 007\n".encode("cp1252"), r"line 1 is not UTF-8 \(byte 0xe9\).*--encoding cp1252"),
        (b"\xef\xbb\xbfa\n\xe9", r"line 2 is not UTF-8 \(byte 0xe9\)"),
        ("a\nb".encode("utf-16") + b"c", r"line 2 is not UTF-16 \(byte 0x63\)"),
        (b"a\0b\n", "line 1 has a NUL"),
    ],
)
def test_other_bytes_are_refused_and_never_guessed(read, content, message):
    with pytest.raises(InvalidInput, match=message):
        read("a.txt", content, [TEXT])


def test_with_no_model_to_go_by_the_file_gives_names_and_types(read):
    contents = read("a.csv", "Title\nwho;TEXT;N\nann;a;1,5\n", [], labels="who")
    assert contents.inputs == {"TEXT": [["a"]], "N": [[1.5]], LABELS: ["ann"]}
    assert contents.notes == ["line 2 is the header, and what stands above it is left out"]


@pytest.mark.parametrize(
    "content",
    [saved(np.save, np.eye(2)), saved(np.savez, np.eye(2)), saved(np.savez_compressed, x=np.eye(2), y=[1])],
    ids=["npy", "unnamed", "named"],
)
def test_arrays_are_told_by_their_content(read, content):
    assert read("a.npy", content, PAIR).inputs["X"].tolist() == [[1, 0], [0, 1]]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_nothing_is_unpickled(read, tmp_path, save):
    with pytest.raises(InvalidInput, match="only pickle can read"):
        read("a.npz", saved(save, np.array([Trap(tmp_path / "sprung")])), PAIR)
    assert not (tmp_path / "sprung").exists()


@with_one_folder
@given(
    st.lists(st.tuples(st.text('ab ,;|\t"\né'), st.floats(allow_nan=False)), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
)
def test_what_the_csv_module_writes_comes_back(read, rows, delimiter):
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([("TEXT", "NET_WEIGHT"), *rows])
    inputs = read("a.csv", file.getvalue(), decimal=".").inputs
    assert inputs == {"TEXT": [[text] for text, _ in rows], "NET_WEIGHT": [[number] for _, number in rows]}


@with_one_folder
@given(
    st.text('X10,;.\t\n\r "[]{}:e-', max_size=24),
    st.sampled_from(["a.csv", "a.txt", "a.jsonl"]),
    st.sampled_from([[], ANY_WIDTH, PAIR, [Target("X", "BYTES", (1,))]]),
    st.sampled_from([{}, {"header_line": 0}, {"header_line": 2}, {"columns": ["*"]}, {"delimiter": " "}]),
)
def test_any_text_is_read_or_refused(read, text, name, targets, hints):
    try:
        contents = read(name, text, targets, **hints)
    except InvalidInput as error:
        assert name in str(error)
    else:
        assert {len(rows) for rows in contents.inputs.values()} == {len(contents.lines)}


@given(st.lists(st.integers(1, 3), min_size=1))
def test_lines_survive_as_runs(steps):
    lines = np.cumsum(steps).tolist()
    assert from_metadata({"line_runs": to_runs(lines)}, len(lines)).tolist() == lines


@pytest.mark.parametrize(
    "runs", ["text", 3, [], [[1, 1]], [[1, 1, 10**12]], [[1, 1, 10**30]], {"a": 1}, None]
)
def test_another_programs_metadata_gives_no_lines(runs):
    assert from_metadata({"line_runs": runs}, 2) is None
