"""Rules about the source that import-linter and the Lua linter cannot express."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STORE = ROOT / "producer/tritonq/store"
LUA = sorted(STORE.glob("lua/*/*.lua"))


def test_only_the_store_builds_keys_and_sends_commands():
    sources = [*ROOT.glob("producer/**/*.py"), *ROOT.glob("workers/**/*.py")]
    users = {file for file in sources if re.search(r"redis\.(keys?|execute|pipeline)\(", file.read_text())}
    assert {file.parent for file in users} == {STORE}


@pytest.mark.parametrize("file", LUA, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_a_script_uses_only_what_its_modules_define(file):
    code = re.sub(r"--.*", "", file.read_text())
    for module in re.findall(r"require '(\w+)'", code):
        source = (STORE / f"lua/include/{module}.lua").read_text()
        for name in re.findall(rf"(?<![\w.]){module}\.(\w+)", code):
            assert re.search(rf"function {module}\.{name}\(|\b{name} = ", source), f"{module}.{name}"
