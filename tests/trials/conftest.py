import shutil
from pathlib import Path

import pytest
from support.fixes import LOOPS, ON_ONE_CORE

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
        reply = stallwise.try_fixes(command=[torch_python, *words], cwd=folder, env=ON_ONE_CORE, **arguments)
        return reply, {each.switch: each for each in reply.results}

    return run
