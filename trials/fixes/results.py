"""What has been found so far, from which a reply can be made at any time."""

from dataclasses import dataclass, field

from stallwise.schemas.benchmark import TimedBy
from stallwise.schemas.fixes import FixResult

JOINER = "+"


def members(result: FixResult) -> list[str]:
    return result.switch.split(JOINER)


@dataclass
class Results:
    timed_by: TimedBy | None = None
    method: str | None = None
    gpu: str | None = None
    baseline_us: float | None = None
    baseline_peak_bytes: int | None = None
    judged: dict[tuple[str, ...], FixResult] = field(default_factory=dict)
    chosen: list[str] = field(default_factory=list)
    not_tried: dict[str, str] = field(default_factory=dict)
    not_asked_for: list[str] = field(default_factory=list)  # though they can matter
    notes: list[str] = field(default_factory=list)

    @property
    def ranked(self) -> list[FixResult]:
        return sorted(self.judged.values(), key=lambda each: (each.verdict != "faster", -(each.speedup or 0)))

    @property
    def tally(self) -> str:
        return ", ".join(
            f"{each.switch} {each.verdict}" + (f" ({each.speedup:.2f}x)" if each.speedup else "")
            for each in self.ranked
        )
