"""How many steps a run takes in each of its turns, so that they show its steady pace and fit into the program."""

import math
from typing import NamedTuple

from stallwise.trials.standalone.fixes.facts import Facts
from stallwise.trials.standalone.fixes.switches import Workers

TURN_S = 0.08
LONG_TURN_S = 0.5
WARM_STEPS, COMPILING_WARM_STEPS = 2, 4
LEAST_STEPS = 7  # of a program: its warm-up, a step to settle, and two turns
LEAST_ROUNDS, ROUNDS = 6, 16  # the sign test needs about 14
LEAST_BURSTS = 3  # a program with fewer takes turns of any length, and its rounds are merged afterwards
BUDGET_S = 10.0  # for a wave's rounds
LEAST_EPOCH_STEPS = 30  # a shorter epoch is no reason to expect the program's end
MOST_SETTLING = 0.6  # of a short program


class Turn(NamedTuple):
    settle: int  # steps before the first turn, in which a loader's queue runs down
    lead_in: int  # before each turn's timed steps, in which the host gets ahead of the GPU
    steps: int


def steps_available(facts: Facts) -> float:
    if facts.ended:
        return facts.steps
    epoch = (facts.epoch_batches or 0) / (facts.batches_per_step or math.inf)
    return epoch if epoch >= max(facts.steps, LEAST_EPOCH_STEPS) else math.inf


def warm_steps(facts: Facts, compiles: bool) -> int:
    """The same for all runs of a wave, so that each round has the same batches in all."""
    is_long = steps_available(facts) >= 4 * COMPILING_WARM_STEPS
    return max(COMPILING_WARM_STEPS if compiles and is_long else WARM_STEPS, facts.first_tokens)


def turn_of(facts: Facts, switches: tuple[str, ...], warm_steps: int) -> Turn:
    settle, lead_in, burst, steps = 1, 1, 1, math.ceil(TURN_S / facts.step_s)
    if facts.tokens_per_call:  # the rounds should meet the start of several calls
        lead_in, steps = 0, max(steps, int(min(facts.tokens_per_call / 4, LONG_TURN_S / 2 / facts.step_s)))
    workers = Workers(facts).count if Workers.name in switches else facts.workers
    if workers and facts.batches_per_step:
        # Workers that do not keep up deliver in bursts, so no step may go untimed, and a turn holds whole bursts.
        burst = math.ceil(workers / facts.batches_per_step)
        settle, lead_in = math.ceil(max(2 * workers, facts.queued_batches) / facts.batches_per_step), 0
        if facts.shares.get("loading", 0) < Workers.least_share and burst * facts.step_s > LONG_TURN_S:
            burst = 1
        steps = burst * math.ceil(steps / burst)
    if (left := steps_available(facts) - warm_steps) < math.inf:
        settle = max(min(settle, int(MOST_SETTLING * left)), 1)
        steps = min(steps, int(left - settle) // ROUNDS - lead_in)
        steps = max(steps // burst, 1) * burst if left - settle >= LEAST_BURSTS * burst else max(steps, 1)
    return Turn(settle, lead_in, steps)


def most_rounds(facts: Facts, turn: Turn, warm_steps: int) -> int:
    """The baseline stops short of the program's end, where it would evaluate and save."""
    return int(min((steps_available(facts) - warm_steps - turn.settle) / (turn.lead_in + turn.steps), ROUNDS))
