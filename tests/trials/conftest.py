import shutil
from pathlib import Path

import pytest
from support.fixes import LOOPS

import stallwise


@pytest.fixture
def folder(tmp_path):
    """A copy of the programs that try_fixes is tested on."""
    return Path(shutil.copytree(LOOPS, tmp_path / "program"))


@pytest.fixture
def tried(folder, torch_python):
    """Calls try_fixes on PyTorch's interpreter with these words. Gives the reply, and its results by switch."""

    def run(*words, needs=None, **arguments):
        if needs and not any(Path(torch_python).parents[1].glob(f"lib/*/site-packages/{needs}")):
            pytest.skip(f"STALLWISE_TEST_TORCH lacks {needs}")
        command, env = [torch_python, *words], {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        reply = stallwise.try_fixes(command=command, cwd=folder, env=env, **arguments)
        return reply, {each.switch: each for each in reply.results}

    return run
