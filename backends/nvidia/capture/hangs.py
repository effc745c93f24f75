"""How long a run under ncu may take, and the lines of its log after which it is taken for dead."""

import re

from stallwise.backends.nvidia import failures
from stallwise.hosts.standalone.supervise import Sign
from stallwise.schemas.capture import CaptureRequest, Target
from stallwise.schemas.collectives import COLLECTIVE

CERTAIN_S = 3.0  # after a line that leaves no doubt, for ncu to end by itself and say more
MIN_PATIENCE_S = 8.0
PATIENCE_SHARE = 0.1  # of the deadline
REPLAY_SLOWDOWN = 1000  # ncu shows progress only every few passes, and those that count instructions are slow
MIN_SECOND_WAIT_S = 60.0
SECOND_WAIT_SHARE = 0.25
_PROGRESS = r"^\.|0%\.|\.(50|100)%"  # ncu prints 0%....50%....100% a dot at a time


def signs(request: CaptureRequest, timeout_s: float, target: Target | None) -> list[Sign]:
    """ncu warns alike of a launch that hangs and of one that is slow, so only the silence after it tells."""
    refused = "|".join(failure.pattern for failure in failures.REFUSALS)
    found = [Sign(f"==ERROR==.*({refused})", CERTAIN_S, failures.DONE)]
    if target and request.replay_mode == "application":  # which prints no progress within a pass
        return found
    replay_s = REPLAY_SLOWDOWN * (target.duration_us or 0) / 1e6 if target else 0
    found.append(Sign(failures.SLOW_LAUNCH, max(MIN_PATIENCE_S, PATIENCE_SHARE * timeout_s) + replay_s, _PROGRESS))
    if not (target and re.match(COLLECTIVE, target.symbol or target.kernel)):  # as in a parameter's type
        found.append(Sign(rf'==PROF== Profiling "{COLLECTIVE}.*: 0%\s*$', CERTAIN_S, _PROGRESS))
    return found


def deadline_s(timeout_s: float, target: Target | None) -> float:
    """Once the survey has waited out the deadline, ncu gets only what it should take to reach the launch."""
    if target is None or target.due_s is None:
        return timeout_s
    return min(timeout_s, round(max(MIN_SECOND_WAIT_S, SECOND_WAIT_SHARE * timeout_s) + 2 * target.due_s))
