"""roofline: how far a kernel is from the hardware's limits."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from stallwise.schemas.counters import DataType
from stallwise.schemas.roofline import RooflineReply
from stallwise.tools.common.arguments import OR_PAIRS, SourceArguments
from stallwise.tools.common.definition import RUNS_PROGRAM, Tool

MAX_VARIABLES = 100
MAX_COUNT = 2**63
_DTYPE_SPELLINGS = {"half": "fp16", "float": "fp32", "double": "fp64", "bfloat16": "bf16"}


class PeakArguments(SourceArguments):
    unlisted = SourceArguments.unlisted | {"peak_tflops", "peak_gbps"}

    gpu_model: str | None = Field(None, description="The GPU whose peaks to use, e.g. h100 or mi300x.")
    peak_tflops: float | None = Field(None, ge=1e-6, le=1e9, description="Overrides the compute peak.")
    peak_gbps: float | None = Field(None, ge=1e-6, le=1e9, description="Overrides the DRAM peak.")


class RooflineArguments(PeakArguments):
    unlisted = SourceArguments.unlisted

    dtype: DataType | None = Field(None, description="Data type of the compute roof. Default: as counted.")
    unit: Literal["vector", "matrix"] | None = Field(None, description="Units that run flops_expr. Default: by dtype.")
    flops_expr: str | None = Field(None, description="Operations that a launch needs, e.g. '2*M*N*K'.")
    bytes_expr: str | None = Field(None, description="DRAM bytes that it needs, read plus written.")
    variables: Annotated[dict[str, float] | None, OR_PAIRS] = Field(
        None, max_length=MAX_VARIABLES, description="The values of the names in the expressions."
    )
    grid_blocks: int | None = Field(
        None, ge=1, le=MAX_COUNT, description="Multiplies expressions that count one block."
    )
    time_ms: float | None = Field(None, ge=1e-9, le=1e12, description="One launch's time, for the expressions.")
    size_bytes: int | None = Field(
        None, ge=2, le=MAX_COUNT, description="Measure the bandwidth of a copy that moves so many bytes."
    )
    plot: bool = Field(False, description="Also return the picture.")

    @property
    def has_expression(self) -> bool:
        return self.flops_expr is not None or self.bytes_expr is not None

    @property
    def has_source(self) -> bool:
        return self.runs_source or self.profile is not None

    @property
    def needs_source(self) -> bool:
        return False

    @property
    def starts_program(self) -> bool:
        return self.runs_source or self.size_bytes is not None

    @field_validator("dtype", mode="before")
    @classmethod
    def _common_spellings(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        name = value.strip().lower().removeprefix("torch.")
        return _DTYPE_SPELLINGS.get(name, name.replace("float", "fp"))

    @model_validator(mode="after")
    def _something_to_place(self) -> Self:
        if not (self.has_source or self.has_expression or self.size_bytes):
            raise ValueError(
                "give `command` or `profile`; or flops_expr, bytes_expr, gpu_model and time_ms; or size_bytes"
            )
        if self.size_bytes and self.has_source:
            raise ValueError("size_bytes measures a copy without `command` or `profile`; a capture takes its own")
        if (self.time_ms or self.grid_blocks or self.variables or self.unit) and not self.has_expression:
            raise ValueError("time_ms, grid_blocks, variables and unit apply to flops_expr and bytes_expr; give one")
        return self


TOOL = Tool(
    name="roofline",
    title="Roofline",
    description="Use to learn whether a kernel is memory bound or compute bound, and how far it is from the GPU's peak "
    "TFLOPS and bandwidth; on a timeline also MFU. flops_expr and bytes_expr add what the algorithm needs; with "
    "gpu_model, dtype and time_ms they work without a profile.",
    arguments=RooflineArguments,
    reply=RooflineReply,
    annotations=RUNS_PROGRAM,
)
