"""The arguments that tools share."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator

from stallwise.schemas.window import Window
from stallwise.tools.common.budget import REPLY_BUDGET

MAX_ROWS = 1000
MAX_LAUNCH_COUNT = 1_000_000
DEFAULT_TIMEOUT_S = 600.0
DEFAULT_PYTHON = "python3"
TAKES_PATH = "takes a path"  # marks a text for which the Python API also takes an os.PathLike


def _as_map(value: object) -> object:
    if not isinstance(value, list):
        return value
    if not all(isinstance(entry, str) and "=" in entry for entry in value):
        raise ValueError("write each entry as NAME=VALUE")
    return dict(entry.split("=", 1) for entry in value)


OR_PAIRS = BeforeValidator(_as_map)  # marks a map that may also be a list of NAME=VALUE
PathText = Annotated[str, TAKES_PATH]
OptionalPath = Annotated[str | None, TAKES_PATH]
RowCount = Annotated[int, Field(ge=1), AfterValidator(lambda rows: min(rows, MAX_ROWS))]
Launcher = Annotated[
    str | list[str] | None, Field(description="Prefix that reaches the GPU, e.g. 'srun --gpus=1', 'docker exec box'.")
]
Inputs = Annotated[str | None, Field(description="A function that makes the arguments, as file.py:name.")]
Python = Annotated[str | None, TAKES_PATH, Field(description="The interpreter that has your packages.")]
# The collector checks these against the GPU, before it runs the program.
TargetCu = Annotated[int | None, Field(description="AMD: the CU to trace, 0-15.")]
ShaderEngineMask = Annotated[str | None, Field(description="AMD: engines to trace, e.g. '0xF'.")]
Activity = Annotated[int | None, Field(description="AMD CDNA: activity counter period, 1-16; 0 is off.")]


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    unlisted: ClassVar[frozenset[str]] = frozenset()  # taken, but left out of the tool list that a model reads
    _reply_ceiling: int | None = PrivateAttr(None)

    def limit_reply(self, ceiling: int | None) -> None:
        self._reply_ceiling = ceiling

    @property
    def reply_budget(self) -> int | None:
        """In bytes. None is no limit."""
        return REPLY_BUDGET

    @property
    def starts_program(self) -> bool:
        return False

    @property
    def profiles(self) -> tuple[str, ...]:
        """The ids or paths that the call opens. It goes to a worker that has read them before."""
        return ()

    @property
    def deadline_s(self) -> float:
        """The longest that the call may go without progress."""
        return DEFAULT_TIMEOUT_S


class Rows(Arguments):
    """The part of a list to return."""

    top_n: RowCount | None = Field(None, description="Rows to return.")
    offset: int = Field(0, ge=0, description="Rows to skip.")

    @property
    def reply_budget(self) -> int | None:
        return self._reply_ceiling if self.top_n else REPLY_BUDGET


class RunArguments(Arguments):
    """Where and how a program is run."""

    unlisted = frozenset({"env", "gpu", "timeout_s", "launcher"})

    cwd: OptionalPath = Field(None, description="The working folder.")
    env: Annotated[dict[str, str] | None, OR_PAIRS] = Field(None, description="Extra environment variables.")
    gpu: int | None = Field(None, ge=0, description="GPU index from detect_gpu.")
    timeout_s: float = Field(DEFAULT_TIMEOUT_S, gt=0, le=86400, description="Deadline for each run.")
    launcher: Launcher = None

    @property
    def deadline_s(self) -> float:
        return self.timeout_s


class _Source(Arguments):
    """Apart, so that these lead the schema."""

    command: Annotated[str | list[str] | None, TAKES_PATH] = Field(None, description="Program and arguments; no shell.")
    profile: OptionalPath = Field(None, description="A profile_id, or a capture's path.")
    function: OptionalPath = Field(
        None, description="In place of command: a Python function to profile, as file.py:name."
    )
    inputs: Inputs = None
    python: Python = None
    kernel_filter: str | None = Field(None, description="A kernel's name, or a regex.")
    launch: int | None = Field(None, ge=0, description="A launch's index, if not a typical one.")


class SourceArguments(RunArguments, _Source):
    """A program to run or a profile to open, and the launch to look at."""

    unlisted = RunArguments.unlisted | {"function", "inputs", "python", "load", "ready_text"}
    unlisted |= {"ranks", "launch_skip", "launch_count", "range_name", "counters"}

    load: Annotated[str | list[str] | None, TAKES_PATH] = Field(
        None, description="If command is a server: the client command that sends it requests."
    )
    ready_text: str | None = Field(None, description="Start load when command prints this.")
    ranks: list[int] | None = Field(None, description="The ranks of a distributed program to look at.")
    launch_skip: int = Field(0, ge=0, description="Kernel launches to skip.")
    launch_count: int | None = Field(
        None, ge=1, le=MAX_LAUNCH_COUNT, description="Kernel launches to cover. Default: all."
    )
    range_name: str | None = Field(None, description="Cover only this NVTX or ROCTx range.")
    counters: bool = Field(True, description="NVIDIA: without them, one run derives counts from the binary.")

    @property
    def names_kernel(self) -> bool:
        return bool(self.kernel_filter) or self.launch is not None

    @property
    def selection(self) -> dict[str, Any]:
        """What picks the same kernel and launch in a further call."""
        return self.model_dump(include={"kernel_filter", "launch"})

    @property
    def window(self) -> Window:
        return Window(launch_skip=self.launch_skip, launch_count=self.launch_count, range_name=self.range_name)

    @property
    def profiles(self) -> tuple[str, ...]:
        return (self.profile,) if self.profile else ()

    @property
    def starts_program(self) -> bool:
        return self.runs_source

    @property
    def runs_source(self) -> bool:
        return self.command is not None or self.function is not None

    @property
    def needs_source(self) -> bool:
        return True

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        given = (self.command is not None) + (self.profile is not None) + (self.function is not None)
        if given > 1 or (self.needs_source and not given):
            raise ValueError("give exactly one of `command` (a program), `profile` (an id or a path) and `function`")
        if self.function is None and (self.inputs or self.python):
            raise ValueError("`inputs` and `python` go with `function`; give that, or leave them out")
        if self.load is not None and self.command is None:
            raise ValueError("`load` is the client of a server that `command` starts; give that, or leave it out")
        if self.ready_text is not None and self.load is None:
            raise ValueError("`ready_text` says when to start `load`, the server's client; give that, or leave it out")
        if self.ready_text is not None and not self.ready_text.strip():
            raise ValueError("`ready_text` is blank; give what the server prints once it is ready, or leave it out")
        return self


class ListArguments(Rows, SourceArguments):
    pass
