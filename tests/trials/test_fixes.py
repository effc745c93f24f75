"""Each switch of try_fixes, in each kind of loop, on the CPU."""

import shutil

import pytest
from support.fixes import IN_BF16, is_right, line_of, write_training


def test_a_host_bound_program_gets_workers_and_waits_for_no_compile(tried, folder):
    reply, results = tried(write_training(folder))
    assert "workers" in reply.best and 1.3 < reply.best_speedup < 3
    assert results["workers"].checked and not results["workers"].changes_precision
    assert results["workers"].edit.startswith(line_of(folder, "main.py", "DataLoader") + "pass num_workers=")
    assert "compile" not in results and "The model takes only" in reply.not_tried["compile"]
    assert reply.baseline_us > 8 * 4000 and reply.timed_by == "host"
    assert reply.next[0].tool == "benchmark"


def test_every_model_of_a_gan_is_switched_and_checked(tried, folder):
    reply, results = tried("gan.py", switches=["bf16", "channels_last", "fused_optimizer", "tf32", "inference_mode"])
    assert is_right(results["bf16"], 0.25) and results["bf16"].error > 1e-4 and results["bf16"].changes_precision
    assert "BCELoss" in results["bf16"].edit
    assert is_right(results["channels_last"], 1e-4) and is_right(results["fused_optimizer"], 1e-4)
    assert results["fused_optimizer"].edit.startswith(line_of(folder, "gan.py", "for_critic ="))
    for name in ("tf32", "inference_mode"):
        assert results[name].reason.startswith("Not run.") and results[name].speedup is None and name in reply.not_tried
    assert "workers" in reply.next[0].why and "switches" not in reply.next[0].arguments


def test_trainer_gets_its_own_words_and_saves_no_checkpoint(tried, folder):
    _, results = tried("trainer.py", switches=["bf16", "workers", "fused_optimizer"], needs="accelerate")
    site = line_of(folder, "trainer.py", "arguments = ")
    assert results["bf16"].edit == f"{site}pass bf16=True to TrainingArguments." and is_right(results["bf16"], 0.1)
    assert results["workers"].verdict == "faster" and "dataloader_num_workers=" in results["workers"].edit
    assert "adamw_torch_fused" in results["fused_optimizer"].edit
    assert not list(folder.glob("out/*"))


def test_lightning_is_timed_on_its_training_and_not_on_its_first_validation(tried, folder):
    reply, results = tried("lit.py", switches=["bf16", "workers"], needs="lightning")
    assert results["bf16"].edit.startswith(line_of(folder, "lit.py", "trainer = ") + 'pass precision="bf16-mixed"')
    assert is_right(results["bf16"], 0.1) and results["bf16"].error > 1e-4
    assert results["workers"].edit.startswith(line_of(folder, "lit.py", "training = "))
    assert "workers" in reply.best and "update" in reply.method


def test_generate_is_timed_by_the_token(tried):
    reply, results = tried("generate.py", switches=["static_cache", "inference_mode", "compile"], needs="transformers")
    assert "first call is left out" in reply.method and reply.baseline_us < 40_000
    assert "token" in reply.method and "static_cache" in reply.not_tried["compile"]
    assert is_right(results["static_cache"], 1e-4) and is_right(results["inference_mode"], 0)


def test_inference_that_reads_its_outputs_with_numpy(tried, folder):
    reply, results = tried("infer.py", switches=["inference_mode", "bf16"])
    assert "call of the model" in reply.method and is_right(results["inference_mode"], 0)
    assert is_right(results["bf16"], 0.06) and line_of(folder, "infer.py", "numpy()")[:-2] in results["bf16"].edit


@pytest.mark.skipif(not shutil.which("g++"), reason="the compiler's CPU code needs g++")
def test_a_compiled_model_with_dropout_and_noise_is_checked(tried):
    _, results = tried("vae.py", switches=["compile"])
    assert is_right(results["compile"], 1e-4) and results["compile"].setup_s > 0.5


def test_each_switch_is_on_in_every_timed_step_and_the_winners_are_combined(tried, folder):
    forward = (
        f"time.sleep(0.04 * (not {IN_BF16}) + 0.04 * x.is_contiguous() + 0.04 * (not optimizer.defaults['fused']))"
    )
    samples = "[(torch.randn(3, 8, 8), 1)] * 10**5"
    reply, results = tried(
        write_training(folder, forward, samples=samples), switches=["bf16", "channels_last", "fused_optimizer"]
    )
    assert all(each.verdict == "faster" and 1.2 < each.speedup < 1.8 for each in results.values())
    assert set(reply.best) == set(results) and reply.best_speedup > 4
    assert [each.changes_precision for each in reply.combinations] == [True, False]
    assert "without that, channels_last with fused_optimizer is" in reply.summary
