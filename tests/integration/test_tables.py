"""pandas, Polars and Arrow tables as inputs."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tritonq import InvalidInput, JobFailed
from tritonq.client.inputs import to_columns
from tritonq.core.codec import UNNAMED, Block
from tritonq_workers.planning.spec import ModelSpec, TensorSpec
from tritonq_workers.planning.validation import join_matrix


def chunked(columns):
    whole = pa.table(columns)
    return pa.concat_tables([whole[:1], whole[1:]])


def arrow_backed(columns):
    return pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype)


def nullable(columns):
    """Its index is not the row number."""
    frame = pd.DataFrame(columns).convert_dtypes()
    return frame.set_axis(frame.index[::-1] + 10)


every_table = pytest.mark.parametrize(
    "table", [nullable, arrow_backed, pl.DataFrame, chunked, pa.record_batch]
)


@every_table
def test_columns_are_inputs(client, table):
    result = client.infer("text", table({"TIMES": [2, 1, 3], "TEXT": ["é\0", "", "c"]}), timeout=30)
    assert result["REPEATED"].ravel().tolist() == ["é\0é\0".encode(), b"", b"ccc"]


@every_table
def test_a_column_of_lists_gives_each_row_a_vector(client, table):
    columns = {"IN_INT64": [[2**62 + 1], [2, 3]], "IN_FP64": [[1.0, np.inf], [3.0, 4.0]]}
    result = client.infer("echo", table(columns), timeout=30)
    assert {
        name: [row.tolist() for row in result[name.replace("IN_", "OUT_")]] for name in columns
    } == columns


@every_table
@pytest.mark.parametrize(
    "column",
    [
        [1, 2, None],
        [0.5, 1.5, None],
        ["a", "b", None],
        [True, False, None],
        [[1], [2], None],
        [[1], [], [2, None]],
    ],
    ids=str,
)
def test_a_null_is_reported_with_its_row(client, table, column):
    given = table({"B": [1, 2, 3], "A": column})
    for inputs, words in [
        (given, "input 'A', row 2, holds a null"),
        ({"X": given["A"]}, "input 'X', row 2, holds a null"),
        ({"X": given}, "input 'X', row 2, holds a null in column 'A'"),
    ]:
        with pytest.raises(InvalidInput, match=words) as caught:
            client.submit("echo", inputs)
        assert caught.value.row == 2


def test_a_null_is_found_in_a_fixed_size_vector_and_in_categories(client):
    vectors = pl.Series([[1, 2], [3, None]], dtype=pl.Array(pl.Float32, 2))
    categories = pd.Series(["a", None], dtype="category")
    for column in (vectors, vectors.to_arrow(), categories, pa.array(categories)):
        with pytest.raises(InvalidInput, match="row 1, holds a null"):
            client.submit("double", column)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_nan_is_a_value_and_a_table_of_features_is_one_input(client, table):
    result = client.infer("double", table({"width": [1.0, np.nan], "height": [3, 4]}), timeout=30)
    np.testing.assert_array_equal(result["Y"], [[2, 6], [np.nan, 8]])


def test_a_table_whose_columns_cannot_be_inputs_is_one_tensor(client):
    x = np.arange(600.0).reshape(2, 300)
    for table in (pd.DataFrame(x[:, :3]), pl.DataFrame(x)):
        np.testing.assert_array_equal(client.infer("double", table, timeout=30)["Y"], 2 * table.to_numpy())


def test_nan_from_none_is_reported_once_pandas_marks_it_as_null(client):
    table = pd.DataFrame({"X": [1, None]}).convert_dtypes()
    for inputs in (table, table["X"], {"X": table}):
        with pytest.raises(InvalidInput, match="row 1, holds a null"):
            client.submit("double", inputs)


@pytest.mark.parametrize("other", [np.float64, np.uint64])
def test_a_large_integer_beside_another_type_is_not_rounded(client, other):
    table = pd.DataFrame({"id": [2**53 + 1], "count": np.array([3], other)})
    assert client.infer("echo", {"IN_INT64": table}, timeout=30)["OUT_INT64"].tolist() == [[2**53 + 1, 3]]
    block = Block(dict(to_columns(table)))
    spec = ModelSpec("ids", "1", 8, {"IDS": TensorSpec("IDS", "INT64", (2,))}, {})
    join_matrix(block, spec, (), 0)
    assert block.tensors[UNNAMED].tolist() == [[2**53 + 1, 3]]


def test_a_column_too_many_is_named(client):
    with pytest.raises(JobFailed, match="unknown input 'id'"):
        client.infer("double", pd.DataFrame({"X": [1.0], "id": [7]}), timeout=30)
    with pytest.raises(InvalidInput, match="several columns named 'X'"):
        client.submit("double", pd.DataFrame([[1, 2]], columns=["X", "X"]))


def test_the_client_imports_none_of_the_libraries():
    code = "import sys, tritonq.client.inputs as i; i.to_columns({'X': (1, 2)}); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"pandas", "polars", "pyarrow"}.isdisjoint(imported)
