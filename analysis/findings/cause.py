"""A cause that a finding can name, and whose terms its advice is in."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from stallwise.schemas.findings import Level
from stallwise.schemas.fixes import SwitchName

# Whose terms the advice is in. `native` is CUDA or HIP, and `library` is for the caller of a kernel that is not theirs.
# `trainer` (transformers' Trainer) and `lightning` run a PyTorch program's loop, and get `torch` where they have none.
Framework = Literal["torch", "trainer", "lightning", "jax", "cupy", "native", "triton", "library"]
Advice = Mapping[Framework, str]  # with the placeholders of `Traits.say`, and those that the rule fills

_TORCH = ("torch", "trainer", "lightning")
_PAGES: dict[Level, str] = {
    "kernel": "skill://bottleneck-analysis/references/causes.md",
    "program": "skill://bottleneck-analysis/references/program-causes.md",
}


@dataclass(frozen=True)
class Cause:
    name: str
    level: Level
    advice: Advice = field(default_factory=dict)  # a kernel's rule words the `native` fix itself, from what it saw
    cases: Mapping[str, Advice] = field(default_factory=dict)  # advice for special cases that the rule tells apart
    costs_precision: bool = False
    caution: str = ""  # follows the advice
    switches: Mapping[str | None, SwitchName] = field(default_factory=dict)  # by case: the one that makes its fix

    @property
    def guide(self) -> str:
        """The address of its section in the skills."""
        return f"{_PAGES[self.level]}#{self.name}"

    def switch(self, framework: Framework, cases: Iterable[str | None]) -> SwitchName | None:
        """With which try_fixes measures the first of these fixes that has one. CuPy has only a variable for TF32."""
        found = (self.switches[case] for case in cases if case in self.switches)
        return next((each for each in found if framework in _TORCH or (framework, each) == ("cupy", "tf32")), None)

    def fix(self, framework: Framework, case: str | None = None) -> str:
        """A case that this framework has no words for, and the runtime neither, gets the usual advice."""
        special = self.cases[case] if case else {}
        base: Framework = "torch" if framework in _TORCH else framework
        terms: tuple[Framework, ...] = (framework, base, "native")
        text = next(advice[each] for advice in (special, self.advice) for each in terms if each in advice)
        return f"{text} {self.caution}".rstrip()
