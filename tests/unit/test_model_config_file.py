"""The file of `tritonq models load --config`."""

import json

import pytest

from tritonq import InvalidInput
from tritonq_workers.ops.admin.models import read_config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ['{\r\n"max_batch_size": 16}\r\n', "# Zoë's\r\nmax_batch_size: 16\r\n"])
def test_both_forms_are_read_as_windows_saves_them(tmp_path, text, encoding):
    (file := tmp_path / "config").write_bytes(text.encode(encoding))
    assert json.loads(read_config(file)) == {"max_batch_size": 16}


def test_a_missing_file_is_not_called_malformed(tmp_path):
    with pytest.raises(InvalidInput, match=r"cannot read .*: No such file"):
        read_config(tmp_path / "absent.json")
