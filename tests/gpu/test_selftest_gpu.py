"""The self-test on a real GPU. Run with -s to see its checks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu


def test_every_path_gives_the_known_answers(tmp_path, home):
    output = tmp_path / "shared.json"
    code = subprocess.run([Path(sys.executable).with_name("stallwise"), "selftest", "--output", output]).returncode
    shared = json.loads(output.read_text())
    print(shared["seconds"])
    assert [check for check in shared["checks"] if check["status"] != "works"] == []
    paths = {"timeline", "counters", "source lines", "pc sampling", "derived counts", "copy baseline", "benchmark"}
    assert paths <= shared["seconds"].keys()
    assert code == 0
    assert str(home) not in output.read_text()
    assert not list((home / "profiles").iterdir())
