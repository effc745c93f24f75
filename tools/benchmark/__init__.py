"""benchmark: check and time candidates against a baseline."""

from typing import Annotated

from pydantic import Field

from stallwise.schemas.benchmark import BenchmarkReply
from stallwise.tools.common.arguments import TAKES_PATH, Inputs, OptionalPath, PathText, Python, RunArguments
from stallwise.tools.common.definition import RUNS_PROGRAM, Gate, Tool

MAX_CANDIDATES = 16


class BenchmarkArguments(RunArguments):
    baseline: PathText = Field(description="The original: file.py:function, a KernelBench file.py, or a command.")
    candidates: Annotated[list[str], TAKES_PATH] = Field(
        min_length=1,
        max_length=MAX_CANDIDATES,
        description=f"Up to {MAX_CANDIDATES} edited versions, in the same form.",
    )
    inputs: Inputs = None
    python: Python = None
    output: OptionalPath = Field(None, description="For commands: 'stdout', or a text or .npy file, to compare.")
    rtol: float | None = Field(None, ge=0, description="Relative tolerance. Default: by dtype.")
    atol: float | None = Field(None, ge=0, description="Absolute tolerance. Default: by the output's scale.")

    @property
    def starts_program(self) -> bool:
        return True


TOOL = Tool(
    name="benchmark",
    title="Check and time an edit",
    description="Use after every edit, to verify that it is still correct and measure its speedup. Compares the "
    "results of candidate functions (PyTorch, Triton, CUDA extensions, JAX, CuPy) or commands with the baseline's, "
    "and times both. Each is faster, slower, same, undecided, wrong or failed.",
    arguments=BenchmarkArguments,
    reply=BenchmarkReply,
    annotations=RUNS_PROGRAM,
    gate=Gate("--fail-unless-faster", "unless a candidate is faster", lambda reply: reply.best is None),
)
