"""What people type, and what they are told. Only the tests at the end call a tool."""

import io
import pty
import re
import shlex
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import Field

from stallwise.schemas.reply import Next, Reply
from stallwise.server.cli import COMMANDS, main, parse
from stallwise.server.commands import progress
from stallwise.server.commands.examples import examples_of
from stallwise.server.commands.flag_names import message_with_flags
from stallwise.server.commands.render import print_reply
from stallwise.server.commands.syntax import Syntax
from stallwise.server.commands.tool import parse_call
from stallwise.tools.catalog import TOOLS
from stallwise.tools.common.arguments import RunArguments

REPORT = str(Path(__file__).parents[2] / "examples/transpose_slow.ncu-rep")
ID = "p-0123456789ab"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder. Its programs leave a file behind if they are run."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app").write_text("#!/bin/sh\ntouch ran\n")
    (tmp_path / "train.py").write_text("open('ran', 'w')\n")
    (tmp_path / "lr=3.json").write_text("{}")
    for name in ("app", "lr=3.json"):  # on some file systems every file is executable
        (tmp_path / name).chmod(0o755)
    yield tmp_path
    assert not (tmp_path / "ran").exists()


def arguments(line):
    return parse(shlex.split(line)).arguments


def mistake(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(shlex.split(line))
    printed = capsys.readouterr()
    assert printed.out == ""
    return printed.err


def commands_in(text):
    return [line for line in re.findall(r"^ +stallwise (.*)$", text, re.M) if "[flags]" not in line]


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("diagnose a.csv", {"profile": "a.csv"}),
        ("diagnose --top_n=3 'a b.csv' --json", {"profile": "a b.csv", "top_n": "3"}),
        (f"analyze_timeline {ID} --kernel_filter top_n", {"profile": ID, "kernel_filter": "top_n"}),
        ("diagnose --ranks 0 1,2 a.csv", {"profile": "a.csv", "ranks": ["0", "1", "2"]}),
        ("diagnose --ranks [0,1] --profile a.csv", {"profile": "a.csv", "ranks": [0, 1]}),
        ("diagnose --env A=1 B=x=y a.csv", {"profile": "a.csv", "env": {"A": "1", "B": "x=y"}}),
        ("diagnose --env A=1 lr=3.json", {"profile": "lr=3.json", "env": {"A": "1"}}),
        (f"profile-application --raw-metrics a,b c {ID}", {"profile": ID, "raw_metrics": ["a", "b", "c"]}),
        (
            """roofline --variables '{"n": 2}' m=3 a.csv --bytes-expr n --dtype half""",
            {"profile": "a.csv", "variables": {"n": 2, "m": "3"}, "bytes_expr": "n", "dtype": "half"},
        ),
        ("diagnose --command 'python train.py' --launcher ''", {"command": "python train.py", "launcher": ""}),
        (
            "diagnose --env A=1 -- ./app --json --top_n 3 -- -h 'a b' ''",
            {"env": {"A": "1"}, "command": ["./app", "--json", "--top_n", "3", "--", "-h", "a b", ""]},
        ),
        ("compare-profiles a --json b", {"before": "a", "after": "b"}),
        ("compare-profiles --before a b", {"before": "a", "after": "b"}),
        ("compare-profiles --after b a", {"before": "a", "after": "b"}),
        ("compare-profiles -- -a -b", {"before": "-a", "after": "-b"}),
        ("benchmark a --env N=1 'b 1,2' --json c", {"baseline": "a", "candidates": ["b 1,2", "c"], "env": {"N": "1"}}),
        ("benchmark --candidates train.py app --baseline a", {"baseline": "a", "candidates": ["train.py", "app"]}),
        ("benchmark --baseline a b --candidates c", {"baseline": "a", "candidates": ["b", "c"]}),
        ("benchmark ./app ./unbuilt sh", {"baseline": "./app", "candidates": ["./unbuilt", "sh"]}),
        ("benchmark ./app 'sh train.py'", {"baseline": "./app", "candidates": ["sh train.py"]}),
        ("benchmark sh b --launcher ssh", {"baseline": "sh", "candidates": ["b"], "launcher": "ssh"}),
        ("write-report --output_dir out a.csv", {"profile": "a.csv", "output_dir": "out"}),
        ("wait-for-job j-1 --cancel", {"job_id": "j-1", "cancel": True}),
        ("read-guide slow-model", {"topic": "slow-model"}),
    ],
)
def test_what_people_type(line, meant, folder):
    assert arguments(line) == meant


def test_the_other_commands_take_either_spelling_in_any_order():
    options = parse(["profiles", "a", "--older_than", "3", "b"])
    assert (options.ids, options.older_than) == (["a", "b"], 3)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("diagnos a", "Did you mean diagnose?"),
        ("timeline a", "Did you mean analyze-timeline?"),
        ("--json diagnose a", "the command comes first"),
        ("diagnose a --kernel-filtr k", "Did you mean --kernel-filter?"),
        ("diagnose --timeout=5 a", "no flag --timeout. Did you mean --timeout-s?"),
        ("serve --readonly", "Did you mean --read-only?"),
        ("write-report a --output d", "Did you mean --output-dir?"),
        ("write-report a", "--output-dir is missing"),
        ("compare-profiles a", "AFTER is missing"),
        ("diagnose", "a program after `--`"),
        ("diagnose --", "a program after `--`"),
        ("diagnose a -- ./app", "exactly one of"),
        ("diagnose --command a -- b", "not both"),
        ("diagnose lr=3.json b", "'b' is one word too many"),
        ("diagnose a --top-n 0 --gpu x", "--gpu: Input should be a valid integer"),
        ("diagnose a --top-n 0 --gpu x", "--top-n: Input should be greater"),
        ("diagnose a --ready-text up", "--ready-text says when to start --load"),
        ("diagnose a --env A", "write NAME=VALUE"),
        ("diagnose a --ranks", "--ranks: expected at least one"),
        ("benchmark -- ./app 4096", "one quoted word"),
        ("benchmark sh train.py sh train.py", "'train.py' is no program. Give each command as one quoted word"),
        ("benchmark ./app 4096 ./app 4096", "one quoted word"),
        ("benchmark sh -x train.py sh -x train.py", "one quoted word"),
        ("analyze-timeline lr=3.json lr=3.json", "pass their folder"),
        ("write-report lr=3.json out", "leave out --output-dir"),
        (f"diagnose -- {shlex.quote(REPORT)}", "is no program. Give a capture without `--`"),
        ("diagnose -- train.py 3", "stallwise diagnose -- python train.py 3"),
        ("roofline --gpu h100", "use --gpu-model"),
    ],
)
def test_a_mistake_gets_a_short_usage_and_a_remedy(line, said, folder, capsys):
    told = mistake(line, capsys)
    command = line.split()[0]
    assert told.startswith(f"usage: stallwise {command if command in COMMANDS else 'COMMAND'} ")
    assert said in told
    assert len(told.splitlines()) <= 6


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("analyze-timeline sh train.py", {"command": ["sh", "train.py"]}),
        ("analyze-timeline train.py 3 --scope all", {"command": ["python", "train.py", "3"], "scope": "all"}),
        ("diagnose --top_n 2 app --size 1 --gpu 0", {"command": ["./app", "--size", "1", "--gpu", "0"], "top_n": "2"}),
    ],
)
def test_a_program_without_its_dashes_gets_the_command_that_was_meant(line, meant, folder, capsys):
    (suggested,) = commands_in(mistake(line, capsys))
    assert arguments(suggested) == meant


def test_a_suggestion_repeats_no_variable(folder, capsys):
    told = mistake("diagnose --env KEY=hunter2 ./app 3", capsys)
    assert ("hunter2" in told, "--env as before" in told) == (False, True)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_each_example_in_the_help_is_accepted(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse([*command.split(), "--help"])
    examples = commands_in(capsys.readouterr().out.partition("examples:")[2])
    assert examples
    for example in examples:
        assert example.startswith(command)
        assert parse(shlex.split(example)).run


def test_a_new_tool_needs_no_entry():
    class Trying(RunArguments):
        command: str | list[str] = Field(description="The program.")
        switches: list[str] | None = Field(None, description="What to try.")

    syntax = Syntax(replace(TOOLS["diagnose"], name="try_things", arguments=Trying))
    (example,) = examples_of(syntax.name, syntax)
    assert parse_call(syntax, shlex.split(example)[1:]).arguments == {"command": ["python", "train.py"]}
    given = parse_call(syntax, ["--switches", "a", "b", "--", "./app"]).arguments
    assert given == {"switches": ["a", "b"], "command": ["./app"]}


@pytest.mark.parametrize(
    ("tool", "given", "read"),
    [
        ("diagnose", {"profile": "it's here", "kernel_filter": "-k<1, 2>", "ranks": [0, 2]}, {}),
        ("diagnose", {"profile": "-odd"}, {}),
        ("diagnose", {"command": ["a b", "--json", "--"], "load": ["c", "d e"]}, {"load": "c 'd e'"}),
        ("roofline", {"command": "./app 3", "bytes_expr": "n", "variables": {"n": 2}, "plot": True}, {}),
        ("compare_profiles", {"before": "-a", "after": "b"}, {}),
        ("compare_profiles", {"before": ID}, {"after": "AFTER"}),
        ("benchmark", {"baseline": "a", "candidates": ["b 1,2", "c"]}, {}),
        ("benchmark", {}, {"baseline": "BASELINE", "candidates": ["CANDIDATES..."]}),
        ("profile_application", {"kernel_filter": "k"}, {"command": ["PROGRAM"]}),
    ],
)
def test_a_next_step_reads_back_as_the_same_call(tool, given, read, capsys):
    print_reply(Reply(summary="", next=[Next(why="Go on", tool=tool, arguments=given)]))
    (printed,) = commands_in(capsys.readouterr().out)
    assert arguments(printed) == given | read


@pytest.mark.parametrize(
    ("given", "message", "shown"),
    [
        ({}, "It is slow. Raise timeout_s.", "It is slow. Raise --timeout-s."),
        ({}, "Pass full_set=true or activity=0, not `gpu`.", "Pass --full-set or --activity=0, not --gpu."),
        ({}, "It holds nothing: pass it as `command`.", "It holds nothing: pass it as --command."),
        (
            {"kernel_filter": "x top_n", "top_n": "3"},
            "No kernel matches kernel_filter 'x top_n'. Kernels seen: a, top_n, b. Raise top_n.",
            "No kernel matches --kernel-filter 'x top_n'. Kernels seen: a, top_n, b. Raise --top-n.",
        ),
        ({"kernel_filter": "k"}, "Launch 3 runs top_n. Pass one.", None),
        ({"top_n": "3"}, "/a/top_n is gone, as are top_n.csv and my_top_n. Look in `kernels`.", None),
        ({"profile": "use top_n `gpu` x"}, "/a/use top_n `gpu` x is a picture.", None),
        ({"timeout_s": "3"}, "It failed. Its last output: bad. Raise timeout_s or `gpu`.", None),
        ({"timeout_s": "3"}, "It failed.\nRaise timeout_s or `gpu`.", None),
    ],
)
def test_messages_name_flags_and_keep_the_users_text(given, message, shown):
    assert message_with_flags(message, TOOLS["profile_application"].arguments.model_fields, given) == (shown or message)


def test_a_log_gets_each_stage_once_and_again_while_it_lasts(monkeypatch):
    repeated = threading.Event()

    class Log(io.StringIO):
        def write(self, text):
            super().write(text)
            if threading.current_thread() is not threading.main_thread():
                repeated.set()

    monkeypatch.setattr(sys, "stderr", log := Log())
    with progress.showing_progress("Working") as report:
        for stage in ("Recording", "Recording", "Reading\n\x1b[2J"):
            report(stage)
    assert re.fullmatch(r"\[0:00:\d\d] Recording\n\[0:00:\d\d] Reading \\x1b\[2J\n", log.getvalue())
    monkeypatch.setattr(progress, "REPEAT_EVERY_S", 0.001)
    with progress.showing_progress("Working"):
        assert repeated.wait(60)
    assert log.getvalue().endswith("] Working\n")


def test_a_terminal_gets_one_line_and_standard_output_stays_clean(capsys, monkeypatch):
    screen, terminal = pty.openpty()
    with open(terminal, "w") as file, monkeypatch.context() as patch:
        patch.setenv("TERM", "xterm")
        patch.setattr(sys, "stderr", file)
        with progress.showing_progress("Working") as report:
            report("Running [bold]a")
            print("{}")
    shown = b""
    with open(screen, "rb", buffering=0) as file, pytest.raises(OSError, match="Input/output"):
        while True:
            shown += file.read(4096)
    assert re.search(r"0:00:\d\d.* Running \[bold]a", shown.decode())
    assert capsys.readouterr().out == "{}\n"


@pytest.mark.parametrize(
    ("word", "meant"),
    [
        ("./app", {"command": ["./app"]}),
        ("train.py", {"command": ["python", "train.py"]}),
        ("sh train.py", {"command": ["sh", "train.py"]}),
        ("train.py:step", {"function": "train.py:step"}),
        ("lr=3.json", None),
        ("absent", None),
    ],
)
def test_what_is_given_as_a_capture_is_never_run(word, meant, folder, capsys):
    assert main(["diagnose", word]) == 1
    assert [arguments(each) for each in commands_in(capsys.readouterr().err)] == ([meant] if meant else [])


def test_a_tools_error_names_the_flag(capsys):
    assert main(["diagnose", REPORT, "--kernel-filter", "top_n("]) == 1
    assert "--kernel-filter 'top_n('" in capsys.readouterr().err


def test_a_guide_is_pointed_to_and_printed_as_it_is(capsys):
    assert main(["diagnose", REPORT]) == 0
    (suggested,) = [each for each in commands_in(capsys.readouterr().out) if "uncoalesced" in each]
    assert main(shlex.split(suggested)) == 0
    page = Path(__file__).parents[2] / "skills/bottleneck-analysis/references/causes.md"
    printed = capsys.readouterr().out
    assert printed.startswith("## uncoalesced_access\n")
    assert printed in page.read_text()


def test_a_failed_baseline_names_its_interpreter_and_how_to_run_a_script(folder, capsys):
    (folder / "a.py").write_text("import absent\n")
    assert main(["benchmark", "a.py", "a.py", "--python", sys.executable]) == 1
    told = capsys.readouterr().err
    assert f"in {sys.executable}; pass --python" in told and "'python a.py'" in told
