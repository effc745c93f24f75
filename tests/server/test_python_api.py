import ast
import subprocess
import sys
from pathlib import Path

import stallwise
from stallwise.schemas import profile
from stallwise.server.type_stub import type_stub

ROOT = Path(__file__).parents[2]
SCRIPT = """\
from pathlib import Path
import stallwise
reply: stallwise.DiagnoseReply = stallwise.diagnose(profile=Path("a.ncu-rep"), ranks=(0, 1))
print(reply.findings[0].fix.upper(), stallwise.open_profile("p").device.vendor)
stallwise.diagnoze(command="./app")
stallwise.diagnose(comand="./app")
stallwise.att_summary(profile="p", view="pipe")
print(reply.nope)
"""


def test_the_stub_is_current_and_every_name_in_it_exists():
    stub = ast.parse((ROOT / "src/stallwise/__init__.pyi").read_text())
    assert ast.dump(stub) == ast.dump(ast.parse(type_stub())), "Run `make snapshots`."
    names = [node.name for node in stub.body if isinstance(node, ast.FunctionDef)]
    names += [node.asname for node in ast.walk(stub) if isinstance(node, ast.alias) and node.asname]
    assert sorted(names) == dir(stallwise)
    assert all(getattr(stallwise, name).__name__ == name for name in names)


def test_mypy_rejects_each_misspelling_and_nothing_else(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    checked = subprocess.run([sys.executable, "-m", "mypy", script], cwd=ROOT, capture_output=True, text=True)
    errors = [line.split(":")[1] for line in checked.stdout.splitlines() if ": error:" in line]
    assert errors == ["5", "6", "7", "8"], checked.stdout


def test_the_launch_table_has_its_columns_in_order():
    released = ["kernel", "duration_us", "calls", "start_us", "grid", "block", "process", "rank"]
    assert list(profile.launch_table(kernel=["k"]).columns[: len(released)]) == released
