"""The two tables of peaks: products in gpus.toml, and what one unit does in a cycle in architectures.toml."""

import tomllib
from functools import cache
from importlib import resources
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from stallwise.schemas.counters import DataType

Unit = Literal["vector", "matrix"]


class _Figures(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    names: list[str]
    vector: dict[DataType, float]
    matrix: dict[DataType, float] = {}
    source: str

    def figure(self, unit: Unit, dtype: DataType) -> float | None:
        return (self.matrix if unit == "matrix" else self.vector).get(dtype)


class Rating(_Figures):
    """A product. Its figures are TFLOPS."""

    name: str
    device_ids: list[int] = []
    arch: str
    units: int
    dies: int | None = None
    mig_memory_gb: int | None = None
    clock_mhz: float
    matrix_clock_mhz: float | None = None
    gbps: float
    l2_mib: int | None = None
    needs: dict[Unit, dict[DataType, str]] = {}

    def rated_clock_mhz(self, unit: Unit, dtype: DataType) -> float:
        """FP64 matrix figures are rated at the full clock."""
        lowered = self.matrix_clock_mhz if unit == "matrix" and dtype != "fp64" else None
        return lowered or self.clock_mhz


class Architecture(_Figures):
    """Its figures are operations per unit and cycle."""

    families: list[str] = []
    paired: bool = False


class Residency(BaseModel):
    """What one unit of an architecture holds at once."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    names: list[str]
    waves: int
    blocks: int
    shared_kib: int
    reserved_shared_bytes: int = 1024  # for each block
    l1_kib: int  # with the shared memory


def _entries(file: str, key: str) -> list[dict[str, Any]]:
    text = resources.files("stallwise.analysis.roofline").joinpath(file).read_text("utf-8")
    return list(tomllib.loads(text)[key])


@cache
def ratings() -> list[Rating]:
    entries: dict[str, dict[str, Any]] = {}
    for entry in _entries("gpus.toml", "gpu"):
        inherited = entries[entry.pop("like")] if "like" in entry else {}
        entries[entry["name"]] = {**inherited, "device_ids": [], **entry}
    return [Rating(**entry) for entry in entries.values()]


@cache
def architectures() -> dict[str | None, Architecture]:
    listed = [Architecture(**entry) for entry in _entries("architectures.toml", "architecture")]
    return {name: each for each in listed for name in each.names}


@cache
def residencies() -> dict[str | None, Residency]:
    listed = [Residency(**entry) for entry in _entries("architectures.toml", "residency")]
    return {name: each for each in listed for name in each.names}
