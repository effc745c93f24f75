"""Which switches are worth a run, from the first recording, and which are then tried together."""

from collections.abc import Sequence

from stallwise.trials.standalone.fixes.facts import Facts, Part
from stallwise.trials.standalone.fixes.switches import SWITCHES, Graphs, Switch

_PARTS: dict[Part, str] = {"loading": "Waiting for batches", "model": "The model", "optimizer": "The optimiser"}


def _obstacle(switch: Switch) -> str | None:
    return "It is on already." if switch.is_on() else switch.lacks()


def _why_it_cannot_matter(switch: Switch, facts: Facts) -> str | None:
    if (share := switch.share()) < switch.least_share:
        return f"{_PARTS[switch.part]} takes only {share:.0%} of a step."
    if isinstance(switch, Graphs) and not facts.launch_bound:
        return "The GPU does not wait for the model's launches."
    return None


def choose(facts: Facts, asked: Sequence[str] | None) -> tuple[list[str], dict[str, str]]:
    """Those to run, the most promising first, and why each of the others is left out."""
    switches = [SWITCHES[name](facts) for name in asked or SWITCHES]
    reasons = {
        each.name: _obstacle(each) or (None if asked else _why_it_cannot_matter(each, facts)) for each in switches
    }
    switches.sort(key=lambda each: -each.usual_saving * each.share())
    return [each.name for each in switches if not reasons[each.name]], {
        name: why for name, why in reasons.items() if why
    }


def changes_precision(switches: Sequence[str]) -> bool:
    return any(SWITCHES[name].precision for name in switches)


def compiles(switches: Sequence[str]) -> bool:
    return any(SWITCHES[name].compiles for name in switches)


def combinations(winners: Sequence[str]) -> list[tuple[str, ...]]:
    """All together, and those that keep the precision. The winners come fastest first."""
    rivals = [name for name in winners if SWITCHES[name].compiles][1:]
    together = [name for name in SWITCHES if name in winners and name not in rivals]
    exact = [name for name in together if not changes_precision([name])]
    return [each for each in dict.fromkeys(map(tuple, (together, exact))) if len(each) > 1]
