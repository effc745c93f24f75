"""The script behind the scores in docs/diagnosis.md."""

from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize("real_gain", [1.2, None], ids=["a small gain", "a final version"])
@pytest.mark.parametrize(("estimate", "is_hit"), [(None, False), (1.1, True), (2.0, False)])
def test_only_an_estimate_that_is_near_counts_as_a_hit(monkeypatch, real_gain, estimate, is_hit):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from labelled import Case
    from score_diagnosis import mark

    case = Case("kernel", Path(), causes=set(), speedup=real_gain, best_speedup=real_gain)
    assert list(mark(case, set(), None, estimate).values()) == [is_hit]
