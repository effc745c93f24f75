"""Holding a command's output against the baseline's: words, numbers, times, noise and drift."""

import io

import numpy as np
import pytest

from stallwise.schemas.benchmark import Tolerance
from stallwise.schemas.errors import InputError
from stallwise.trials.commands.expected import Expected
from stallwise.trials.commands.outputs import read_output


def encoded(output):
    if isinstance(output, str):
        return output.encode()
    np.save(buffer := io.BytesIO(), output)
    return buffer.getvalue()


def expecting(*runs, **tolerance):
    expected = Expected(Tolerance(**tolerance))
    for run in runs:
        expected.add(encoded(run))
    return expected


def judged(old, new, **tolerance):
    expected = expecting(*(old if isinstance(old, list) else [old]), **tolerance)
    outcome = expected.compare(encoded(new))
    return "wrong" if outcome.wrong else "unchecked" if outcome.reason or expected.unchecked else "right"


def reason(old, new):
    return expecting(old).compare(encoded(new)).reason


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("v1 on sm_90: 1.5", "\ufeffv1 on sm_90:\r\n\r\n1.50000"),
        ("sum 1234.5678", "sum 1234.5702"),
        ("0.123", "0.124"),
        ("1.0D+03 -nan inf 2", "1000 NaN Infinity 2"),
        ("1,2;3", "1\t2 3"),
        ("-1.5", "\N{MINUS SIGN}1.5"),
        ("PASS", "\x1b[32mPASS\x1b[0m"),
        ("[ 1.25 -2.5\n  3. ]", "[1.25 -2.5 3.0]"),
        ("mismatches: 0", "mismatches: 0"),
        ("PASS in 1m 5s", "PASS in 58.2s"),
        ("sum 2.5 at 1.2 s/it", "sum 2.5 at 3.1 it/s"),
        ("sum 2.5, tokens/sec: 987", "sum 2.5, tokens/sec: 5,123"),
        ("12,345 tokens/s, sum 2.5", "987 tokens/s, sum 2.5"),
        ("I0101 01:23:27.123456 1402 train.py:45] sum 2.5", "I0101 01:23:29.000001 77 train.py:48] sum 2.5"),
        ("10:00:01 | INFO | __main__:train:45 - sum 2.5", "10:00:02 | INFO | __main__:train:48 - sum 2.5"),
        ("sum 1,234,567.89", "sum 1,234,569.01"),
        ("sum 2.5, took 1.2 ms", "sum 2.5, took 870 us"),
        ("sum,time (ms)\n2.5,1.2", "sum,time (us)\n2.5,870"),
        ('{"sum": 2.5, "times": [1.5, 1.25]}', '{"sum": 2.5, "times": [0.5, 0.5, 0.5]}'),
        ("Fri Jan  1 01:23:27 UTC 2027 sum 2.5", "Sat Jan  2 00:00:01 UTC 2027 sum 2.5"),
        ("2027-01-01 23:59:59,123 INFO sum 2.5", "2027-01-02 00:00:00,004 INFO sum 2.5"),
        (
            "\r  0%|   | 0/9 [00:00<?, ?it/s]\r 44%|#4 | 4/9 [00:01<00:01, 3.9it/s]"
            "\r100%|###| 9/9 [00:02<00:00, 4.0it/s]\n2.5",
            "\r  0%|   | 0/9 [00:00<?, ?it/s]\r100%|###| 9/9 [00:00<00:00, 90.1it/s]\n2.5",
        ),
        (
            "1/9 [>.....] - ETA: 3s - loss: 2.9\r9/9 [======] - 3s 310ms/step - loss: 2.25",
            "9/9 [======] - 0s 870us/step - loss: 2.25",
        ),
    ],
)
def test_text_that_matches(old, new):
    assert judged(old, new) == "right"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Result = PASS", "Result = FAIL"),
        ("✓ 1.5", "✗ 1.5"),
        ("v1: 1.5", "v2: 1.5"),
        ("hash 3f9a01", "hash 3f9a02"),
        ("hash 12345e1f7", "hash 12346e1f7"),
        ("18446744073709551615", "18446744073709551614"),
        ("a cat", "acat"),
        ("1.5", "1.6"),
        ("1.00", "1.01"),
        ("1.2345", "1"),
        ("1.5", "-1.5"),
        ("1.5", "nan"),
        ("inf", "1e30"),
        ("1000000", "1000001"),
        ("1 2", "1"),
        ("900,234.50", "900,236.50"),
        ("iter 1 hash 5000\niter 2 hash 6000\niter 3 hash 70", "iter 1 hash 5000\niter 2 hash 6001\niter 3 hash 71"),
        ("batch 32 sum 123.45", "batch 32 sum 124.45"),
        ("1\r2\r", "3\r2\r"),
        ("1e9 1e9 0.001000", "1e9 1e9 0.002000"),
        ("1e-9", "0"),
        ("max error 1.2e-07", "max error 3.1e-02"),
        ("100%|###| 9/9 [00:02<00:00, 4.0it/s, loss=2.25]", "100%|###| 9/9 [00:02<00:00, 4.0it/s, loss=3.25]"),
        (" 44%|#4 | 4/9 [00:01<00:01, 3.9it/s]sum 2.5", " 44%|#4 | 4/9 [00:01<00:01, 3.9it/s]sum 3.5"),
    ],
)
def test_text_that_differs(old, new):
    assert judged(old, new) == "wrong"


# T is a time or a rate, and R a result.
@pytest.mark.parametrize(
    "form",
    [
        "loss R time Ts",
        "time: Ts | valid loss R | valid ppl R",
        "lr R | ms/batch T | loss R",
        "loss R ms/batch T acc R",
        "score R tokens/sec: T",
        "score R tok/s T sum R",
        "R in T ms, T GB/s, T TFLOPS, T it/s",
        "iter 5: loss R, time Tms, mfu T%",
        "speedup Tx, Tx faster, sum R",
        "elapsed 0:01:T ETA 3:T sum R",
        "Epoch: [0][ 1/9]\tTime T ( T)\tData T ( T)\tLoss R (R)\tAcc@1 R ( R)",
        "eta: 0:01:02 loss: R (R) time: T data: T",
        "{'train_runtime': T, 'train_samples_per_second': T, 'train_loss': R, 'epoch': R}",
        '{\n "elapsedMs": T,\n "latency": {\n  "mean": T,\n  "p99": T\n },\n "mean": R\n}',
        "step_time=T sum=R step_ms=T time_forward=T",
        "latency mean T min T max T\nmean R min R max R",
        "time Ts mean R",
        "T ms ± T ms per loop, R",
        "Time for 100 steps: T\nTime per step: T\nAverage time (s): T\nR",
        "real 0mTs\nR",
        "step,loss,time_s\n1,R,T\n2,R,T\nsum R",
        "step,loss,time\n,,ms\n1,R,T\n,,\n2,R,T",
        "relu T ± T ms, sum R ± R",
        "name;Time (ms);sum\nrelu;T;R",
        "| kernel | GB/s | sum |\n|---|---|---|\n| relu | T | R |",
        "kernel    time (ms)   max value\n--------\nrelu   T   R\ngelu   T   R",
        "step loss time\n1 R T\n2 R T",
        "   size  latency  sum\n0  64  T  R",
        "Measuring time\ntotal R",
        "time\nloss R",
        "learning rate R, error rate R, timestep R, time step R, time_steps: R",
        "psnr R ms_ssim R, psnr R MS-SSIM R, R samples, R steps, R seeds",
        "mean R min R max R",
        "epoch R min loss R second moment R",
        "velocity R m/s, simulation time R, rms error R s",
        "time Ts (R items)",
    ],
)
def test_times_are_left_out_and_every_result_beside_them_counts(form):
    first, *parts = (marked := form.replace("Time", "\0").replace("TFLOPS", "\1").replace("ETA", "\2")).split("R")

    def filled(time, changed=None):
        text = first + "".join(("47.25" if at == changed else "31.75") + part for at, part in enumerate(parts))
        return text.replace("T", time).replace("\0", "Time").replace("\1", "TFLOPS").replace("\2", "ETA")

    assert judged(filled("12.5"), filled("07.25")) == "right"
    assert bool(expecting(filled("12.5")).notes) == ("T" in marked)
    assert [judged(filled("12.5"), filled("12.5", at)) for at in range(len(parts))] == ["wrong"] * len(parts)


def test_the_times_are_named_and_a_difference_is_located():
    assert expecting("ms/batch 5.1 | loss 7.6 | 3 GB/s").notes == [
        "Left out of the comparison as times or rates: ms/batch, GB/s."
    ]
    assert "line 2 ('sum 2.5'): 2.5, where the baseline has 2.4" in reason("n 3\nsum 2.4", "n 3\nsum 2.5")
    assert "line 1 ('FAIL'), where the baseline has line 1 ('PASS')" in reason("PASS", "FAIL")
    assert "ends before the baseline's line 2 ('b')" in reason("a\nb", "a")
    assert "integers that differ by one" in reason("hits 10 20", "hits 11 19")
    assert "integers that differ by one" in reason(np.array([2**60, 3]), np.array([2**60 + 1, 3]))
    assert judged(np.array([2**60, 3]), np.array([2**60 + 1, 3])) == "wrong"


@pytest.mark.parametrize(
    "output",
    [
        "",
        "nan",
        "Running on the GPU\nn=4096 time 0.2s\ndone",
        "epoch 1 took 3 s\nepoch 2 took 3 s",
        "kernel,time_ms\nrelu,1.5",
        "step 1 lr 0.1 loss 2.5\nstep 2 lr 0.1 loss nan",
        np.full(9, np.nan),
        np.zeros(9),
        np.ones(0),
    ],
)
def test_an_output_without_a_result_checks_nothing(output):
    assert judged(output, output) == "unchecked"


def test_a_tolerance_admits_a_difference_but_a_loose_one_checks_nothing():
    assert judged("sum 2.40", "sum 2.45", rtol=0.05) == judged("sum 2.40", "sum 2.45", atol=0.1) == "right"
    assert (
        judged("sum 2.4", "sum 2.4", rtol=0.5) == judged("sum 1e9 mean 0.5", "sum 1e9 mean 0.5", atol=1) == "unchecked"
    )
    assert judged("step 1000 sum 2.5", "step 1001 sum 2.5", rtol=0.05) == "wrong"


def test_figures_that_are_all_rounding_or_memory_convict_no_one():
    assert judged("PASS max error 1.2e-07", "PASS max error 2.4e-07") == "unchecked"
    assert judged("PASS max error 1.2e-07", "PASS max error 2.4e-07", atol=1e-5) == "right"
    assert judged("loss 2.5 max mem: 900", "loss 2.5 max mem: 700") == "unchecked"
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(32, 32)))[0].astype(np.float32)
    assert judged(basis @ basis.T, basis.T @ basis) == "unchecked"


def as_text(array):
    return "\n".join(f"{value:.7e}" for value in array)


@pytest.mark.parametrize("written", [np.asarray, as_text])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e6])
@pytest.mark.parametrize("masked", [0, 1, 150, 290])
def test_rounding_passes_and_no_small_error_does_behind_a_mask(written, scale, masked):
    random = np.random.default_rng(masked)
    terms = (scale * random.normal(size=(300, 512)) / 20).astype(np.float32)
    mask = np.where(np.arange(300) < masked, -1e9 * scale, 0).astype(np.float32)
    total = terms.sum(1) + mask
    assert judged(written(total), written(terms[:, ::-1].cumsum(1)[:, -1] + mask)) == "right"
    for place in random.integers(masked, 300, 5):
        planted = total.copy()
        planted[place] += 0.01 * scale
        assert judged(written(total), written(planted)) == "wrong"


def test_neither_a_mask_nor_other_labels_widen_the_tolerance_of_zeros_and_small_figures():
    mask = np.where(np.arange(64) % 2, -1e9, 0).astype(np.float32)
    assert judged(mask, mask + np.float32(0.5)) == "wrong"
    counts = "".join(f"weight {1.5**power:.3f}\n" for power in range(30))
    assert judged(f"{counts}bias 0.50000", f"{counts}bias 0.50020") == "wrong"


def test_arrays_keep_their_precision_and_type():
    total = np.random.default_rng(0).normal(size=64).astype(np.float32)
    assert "index [" in reason(total, total.astype(np.float16).astype(np.float32))
    assert "float16[64]" in reason(total, total.astype(np.float16))
    assert judged(total > 0, total > 0.1) == judged(total * 1j, total * 1.01j) == "wrong"


@pytest.mark.parametrize(
    "data",
    [encoded(np.ones(99))[:-8], encoded(np.ones(9))[:20], encoded(np.array(["a"])), b"1\0\2", encoded(np.ones(9)) * 2],
)
def test_unreadable_output_is_refused(data):
    with pytest.raises(InputError):
        read_output(data)


@pytest.mark.parametrize("runs", [3, 4, 12])
@pytest.mark.parametrize("lines", [1, 30])
def test_an_unseeded_copy_is_never_wrong_and_a_far_loss_never_right(runs, lines):
    random = np.random.default_rng(runs)

    def log(loss=2.3):
        return "\n".join(f"step {n} loss {value:.4f}" for n, value in enumerate(random.normal(loss, 0.004, lines)))

    baselines = [[log() for _ in range(runs)] for _ in range(40)]
    copies = [judged(each, log()) for each in baselines]
    assert "wrong" not in copies
    assert copies.count("right") >= (39 if runs == 12 else 32)
    assert {judged(each, log(2.5)) for each in baselines} <= ({"wrong"} if runs == 12 else {"wrong", "unchecked"})


def test_a_wide_spread_checks_nothing_but_an_id_may_vary():
    assert judged(["loss 2.1", "loss 2.9", "loss 2.5"], "loss 2.4") == "unchecked"
    assert judged(["pid 17 sum 2.5", "pid 950 sum 2.5"], "pid 31000 sum 2.5") == "right"
    assert judged(["pid 17 sum 2.5", "pid 950 sum 2.5"], "pid 31000 sum 3.5") == "wrong"


def test_words_that_vary_in_the_baseline_do_not_count():
    runs = ["in /tmp/tmpa8x sum 2.5 run 3f9a PASS", "in /tmp/412 sum 2.5 run 77 PASS"]
    assert judged(runs, "in /tmp/zz sum 2.5 run c0de PASS") == "right"
    assert judged(runs, "in /tmp/zz sum 3.5 run c0de PASS") == judged(runs, "in a sum 2.5 run b FAIL") == "wrong"
    assert judged(["hash 3f9a", "hash a1b2"], "hash 0") == "unchecked"
    assert judged(["n 1.5 PASS", "n 1.5 FAIL"], "n 1.5 FAIL") == "unchecked"
    assert judged(["once upon", "a b c"], "x") == "unchecked"
    assert judged(["Downloading\nsum 2.5", "sum 2.5", "sum 2.5"], "sum 3.5") == "wrong"


def test_ranks_may_print_in_any_order_if_the_baselines_do():
    runs = ["rank 0 sum 1.5\nrank 1 sum 2.5", "rank 1 sum 2.5\nrank 0 sum 1.5"]
    assert judged(runs, "rank 1 sum 2.50\nrank 0 sum 1.50") == "right"
    assert judged(runs, "rank 0 sum 2.5\nrank 1 sum 1.5") == "wrong"


def training(rate=0.9, reordered=False, digits=4):
    """One weight descends in float32, and another bounces, which amplifies its rounding."""
    slow, bouncing, lines = np.float32(1), np.float32(0.3), []
    for step in range(200):
        if step % 10 == 0:
            lines.append(f"step {step} loss {1 + slow + bouncing * bouncing / 10:.{digits}f}")
        slope = bouncing * (bouncing * bouncing - 1) if reordered else bouncing * bouncing * bouncing - bouncing
        slow, bouncing = slow - np.float32(rate / 30) * slow, bouncing - np.float32(1.6 * bool(rate)) * slope
    return "\n".join(lines)


@pytest.mark.parametrize("digits", [2, 4, 7])
def test_training_that_drifts_is_neither_wrong_nor_checked_and_other_training_is_not_approved(digits):
    baseline = training(digits=digits)
    assert judged(baseline, training(digits=digits, reordered=True)) == "unchecked"
    assert judged(baseline, training(0, digits=digits)) == judged(baseline, training(3, digits=digits)) == "wrong"
    assert judged(baseline, training(0.92, digits=digits)) != "right"


def test_drift_excuses_what_follows_it_but_no_lone_error_and_no_nan():
    log = "epoch 1 loss 2.3000\nepoch 2 loss {}\nepoch 3 loss {}\n{}".format
    assert judged(log("1.9000", "1.5000", "saved"), log("1.9005", "1.5900", "no gain")) == "unchecked"
    assert judged(log("1.9000", "1.5000", ""), log("1.9100", "1.5000", "")) == "wrong"
    assert judged(log("1.9000", "1.5000", ""), log("1.9005", "nan", "")) == "wrong"
    jumpy = "".join(f"step {20 * n} loss 0.{n}123\n" for n in range(1, 4)) + "step 80 loss {}\nstep 100 loss {}"
    assert judged(jumpy.format(0.0757, 0.1229), jumpy.format(0.1141, 0.1181)) == "unchecked"
