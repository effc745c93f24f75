"""The order in which the judge gives functions their turns, with made-up turns."""

import random
from collections import defaultdict
from unittest.mock import Mock

from stallwise.trials.standalone.evidence import Evidence
from stallwise.trials.standalone.judge import WARM_UP_ROUNDS, Judge


def test_rounds_of_functions_alternate_their_order():
    orders = []

    def play_round(number, rehearsals):
        orders.append(list(rehearsals))
        return dict.fromkeys(rehearsals, 1.0)

    judge = Mock(
        _alive=dict.fromkeys([None, 0, 1]), _random=random.Random(0), _evidence=defaultdict(lambda: Mock(call_s=1))
    )
    judge._round, judge._is_enough = play_round, lambda racing, rounds, elapsed_s: rounds == 4
    Judge._race(judge)
    first, *later = orders[WARM_UP_ROUNDS : WARM_UP_ROUNDS + 4]
    assert (len(first), later) == (3, [first[::-1], first, first[::-1]])


def test_one_call_that_was_held_up_does_not_shorten_the_burst():
    evidence = Evidence(1)
    evidence.calls_s += [0.001] * 15 + [0.1]
    assert evidence.call_s == 0.001
