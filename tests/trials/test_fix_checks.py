"""What try_fixes says of a switch that breaks the program, and of a program that cannot be checked."""

import pytest
from support.fixes import IN_BF16, IN_CHANNELS_LAST, is_right, write_training


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("x = (x + 1000) - 1000", "differs by"),
        (f"x = x * float('nan' if {IN_BF16} else 1)", "NaN"),
        (
            "x.register_hook(lambda gradient: (gradient + 1000) - 1000 if x.dtype.itemsize == 2 else None)",
            "gradient of Net",
        ),
    ],
)
def test_a_model_that_bf16_breaks_is_wrong(tried, folder, fault, said):
    reply, results = tried(write_training(folder, fault), switches=["bf16"])
    assert results["bf16"].verdict == "wrong" and said in results["bf16"].reason
    assert results["bf16"].speedup is None and reply.best is None


def test_a_crash_and_a_hang_cost_only_their_own_results(tried, folder):
    forward = f"""if {IN_BF16}:
            time.sleep(600)
        if {IN_CHANNELS_LAST}:
            try:
                x.view(-1)
            finally:
                raise ValueError('a later error')"""
    reply, results = tried(write_training(folder, forward), switches=["bf16", "channels_last", "workers"], timeout_s=25)
    assert results["bf16"].verdict == "failed" and "timeout_s" in results["bf16"].reason
    assert results["channels_last"].verdict == "failed" and "view size" in results["channels_last"].reason
    assert "later" not in results["channels_last"].reason and reply.best == ["workers"]


def test_weights_that_no_seed_decides_are_taken_from_the_baseline(tried, folder):
    before = "torch.seed(); model = Net()"
    _, results = tried(write_training(folder, before=before), switches=["channels_last"])
    assert is_right(results["channels_last"], 1e-4)


def test_a_baseline_that_disagrees_with_itself_leaves_the_switches_unchecked(tried, folder):
    forward = "x = x * (1 + os.urandom(1)[0] / 256 + os.getpid() % 7)"
    reply, results = tried(write_training(folder, forward), switches=["workers"])
    assert results["workers"].verdict == "faster" and not results["workers"].checked
    assert "two runs of the unchanged program" in results["workers"].reason and "unchecked" in reply.summary
