"""Sets a process of the user's program up for its job."""

from __future__ import annotations

import json
import os
import random
from pathlib import Path
from typing import Any

from stallwise.trials.standalone.fixes.channel import rank
from stallwise.trials.standalone.fixes.conductor import HOOKED_FILE
from stallwise.trials.standalone.fixes.facts import Facts, Job
from stallwise.trials.standalone.fixes.files import FileGuard
from stallwise.trials.standalone.fixes.patching import after_import
from stallwise.trials.standalone.fixes.recording import Recording
from stallwise.trials.standalone.fixes.trial import Trial
from stallwise.trials.standalone.seeds import seed_library

LEAST_TORCH = (2, 3)


def _refuse_if_old(torch: Any) -> None:
    if torch.__version__ < LEAST_TORCH:
        raise SystemExit(f"try_fixes needs PyTorch 2.3 or later, and this is {torch.__version__}.")


def start(job_file: str) -> None:
    job = Job(**(fields := json.loads(Path(job_file).read_text())))
    Path(job.folder, HOOKED_FILE).touch()
    # With the same seeds, all runs meet the same batches in the same order.
    random.seed(seed := rank())
    after_import("numpy", lambda _: seed_library("numpy", seed))
    after_import("torch", _refuse_if_old)
    after_import("torch", lambda _: seed_library("torch", seed))
    (guard := FileGuard(job.began, job.folder)).install()
    os.environ.setdefault("WANDB_MODE", "disabled")  # each run would be logged as one of the user's
    hook = Trial(job, Facts(**fields["facts"]), guard) if job.facts else Recording(job, guard)
    hook.install()
