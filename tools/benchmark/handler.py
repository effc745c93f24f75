import os
from pathlib import Path

from stallwise.backends.reservation import take_turn
from stallwise.hosts.local import Host
from stallwise.schemas.benchmark import BenchmarkReply, PythonEntry, Tolerance, Trial, Trials
from stallwise.schemas.capture import Gpu
from stallwise.schemas.errors import InputError, StallwiseError
from stallwise.tools.benchmark import BenchmarkArguments
from stallwise.tools.benchmark.entries import Entries, read_entries
from stallwise.tools.benchmark.reply import reply_for
from stallwise.tools.common.arguments import DEFAULT_PYTHON
from stallwise.tools.common.workspace import Workspace
from stallwise.trials.commands.contest import run_commands
from stallwise.trials.commands.recovery import Recovery
from stallwise.trials.commands.runner import runner_for
from stallwise.trials.functions import run_functions


def _run(
    arguments: BenchmarkArguments,
    entries: Entries,
    workspace: Workspace,
    host: Host,
    gpu: Gpu | None,
    folder: Path,
    recovery: Recovery,
) -> Trials:
    tolerance = Tolerance(rtol=arguments.rtol, atol=arguments.atol)
    if not isinstance(baseline := entries.baseline, PythonEntry):
        commands = [each for each in entries.candidates if isinstance(each, list)]
        with runner_for(host, folder, arguments.output or None, recovery) as runner:
            return run_commands(baseline, commands, arguments.output, tolerance, gpu, runner)
    functions = [each for each in entries.candidates if isinstance(each, PythonEntry)]
    python = os.path.expanduser(arguments.python or DEFAULT_PYTHON)
    return run_functions(
        baseline, functions, entries.inputs, tolerance, python, gpu, host, folder, workspace.interpreters
    )


def _measure(arguments: BenchmarkArguments, workspace: Workspace, recovery: Recovery) -> tuple[Entries, Trials, Path]:
    entries = read_entries(arguments, workspace.host(arguments, runs_remotely=bool(arguments.launcher)).cwd)
    refused = [each for each in entries.candidates if isinstance(each, InputError)]
    if len(refused) == len(entries.candidates):
        raise refused[0]
    words = [word for each in (entries.baseline, *entries.candidates) if isinstance(each, list) for word in each]
    with (
        workspace.reach(arguments) as host,
        take_turn(host, workspace.store.subfolder("locks"), arguments.gpu, words) as gpu,
        workspace.store.draft() as folder,
    ):
        recovery.put_back_all(host, folder)
        try:
            trials = _run(arguments, entries, workspace, host, gpu, folder, recovery)
        finally:
            recovery.put_back_all(host, folder)  # one of its own runs may have been killed
    measured = iter(trials.candidates)
    trials.candidates = [
        Trial(failure="failed", reason=str(each)) if isinstance(each, InputError) else next(measured)
        for each in entries.candidates
    ]
    return entries, trials, host.cwd


def answer(arguments: BenchmarkArguments, workspace: Workspace) -> BenchmarkReply:
    recovery = Recovery(workspace.store)
    try:
        recovery.put_back_here()
        entries, trials, cwd = _measure(arguments, workspace, recovery)
    except StallwiseError as error:
        if recovery.said:
            raise type(error)(" ".join([*dict.fromkeys(recovery.said), str(error)])) from None
        raise
    return reply_for(arguments, entries, trials, cwd, recovery.said)
