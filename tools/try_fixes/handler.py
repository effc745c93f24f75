from contextlib import closing

from stallwise.backends.reservation import take_turn
from stallwise.hosts.local import split_command
from stallwise.schemas.errors import CaptureError
from stallwise.schemas.fixes import FixesReply
from stallwise.tools.common.workspace import Workspace
from stallwise.tools.try_fixes import FixesArguments
from stallwise.tools.try_fixes.reply import reply_for
from stallwise.trials.commands.recovery import Recovery
from stallwise.trials.fixes.recording import record
from stallwise.trials.fixes.results import Results
from stallwise.trials.fixes.search import Search
from stallwise.trials.fixes.variables import try_variables
from stallwise.trials.fixes.waves import Conductor


def answer(arguments: FixesArguments, workspace: Workspace) -> FixesReply:
    command, store = split_command(arguments.command), workspace.store
    asked = list(dict.fromkeys(arguments.switches)) if arguments.switches else None
    with (
        workspace.reach(arguments) as host,
        take_turn(host, store.subfolder("locks"), arguments.gpu, command) as gpu,
        store.draft() as folder,
        closing(Conductor(command, host, folder)) as conductor,
    ):
        recorded = record(conductor, host.timeout_s)
        if not recorded.facts.step_end:
            conductor.close()
            results = try_variables(command, recorded.libraries, asked, host, gpu, folder, Recovery(store))
            return reply_for(arguments, results, host.cwd)

        def publish(results: Results) -> None:
            workspace.keep(reply_for(arguments, results, host.cwd))
            workspace.progress(f"So far: {results.tally}")

        search = Search(conductor, recorded, host.timeout_s, publish)
        try:
            search.run(asked)
        except CaptureError as error:
            if not search.results.judged:
                raise
            search.results.notes.insert(0, f"The work was broken off, and these are the results until then. {error}")
        return reply_for(arguments, search.results, host.cwd)
