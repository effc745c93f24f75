"""What is done to every tool's reply before it leaves the worker."""

from collections.abc import Sequence

from stallwise.profiles.plots import PLOTS_URI, keep_plot
from stallwise.profiles.store import Store
from stallwise.schemas.plain_text import harmless_copy
from stallwise.schemas.reply import Next, Reply
from stallwise.server.runtime.task import Task
from stallwise.tools.common.budget import within_budget

# These are passed back or opened, so they must stay as they are. Whatever prints them quotes them.
_EXACT_FIELDS = {"arguments", "profile_id", "files", "plot_file"}


def _with_plot_kept(reply: Reply, store: Store) -> Reply:
    """Several clients show the model only the structured reply, so that must lead to the picture too."""
    if not reply.image_png or not (path := keep_plot(store, reply.image_png)):
        return reply
    step = Next.reading("The picture, if you see none and cannot open plot_file", f"{PLOTS_URI}/{path.name}")
    return reply.model_copy(update={"plot_file": str(path), "next": [*reply.next, step]})


def _with_served_steps(reply: Reply, served: Sequence[str]) -> Reply:
    steps = [step for step in reply.next if step.tool in served]
    return reply if steps == reply.next else reply.model_copy(update={"next": steps})


def finished(reply: Reply, task: Task, warnings: Sequence[str]) -> Reply:
    """The reply stays within its budget, whatever is added here."""
    reply = _with_served_steps(reply, task.served)
    done = reply.model_copy(update={"warnings": [*warnings, *reply.warnings]}) if warnings else reply
    done = harmless_copy(_with_plot_kept(done, task.store), _EXACT_FIELDS)
    if done is reply or (budget := task.arguments.reply_budget) is None:
        return done
    done = within_budget(done, budget)
    done.warnings = list(dict.fromkeys(done.warnings))
    return done
