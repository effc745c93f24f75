"""An instruction's meaning as a sum of products, for captures that do not hold the kernel's arguments.

The sum is fitted to what the instruction computes from zeros and ones, and kept if it holds for arbitrary words too.
"""

from functools import lru_cache
from math import prod

import numpy as np

from stallwise.backends.nvidia.meanings import evaluate
from stallwise.backends.nvidia.operands import WORD, Instruction, Unknown, Values, address_terms, operand, signed
from stallwise.schemas.isa import BLOCK_INDICES, UNKNOWN_INDEX, Formula, Sum

MAX_INPUTS = 4
_CORNERS = np.arange(1 << MAX_INPUTS)
_ARBITRARY = np.random.default_rng(0).integers(WORD, size=(MAX_INPUTS, 8))
_SPECIAL = dict(zip(("SR_CTAID.X", "SR_CTAID.Y", "SR_CTAID.Z"), BLOCK_INDICES, strict=True))
_WITHIN_A_BLOCK = ("SR_TID", "SR_LANEID")


def _input(name: str) -> str:
    is_special = name.startswith("SR_") and not name.startswith(_WITHIN_A_BLOCK)
    return _SPECIAL.get(name, UNKNOWN_INDEX) if is_special else name


class _Probe:
    """Each input is 0 or 1 in the first threads, in every combination, and arbitrary in the others."""

    def __init__(self) -> None:
        self.inputs: dict[str, Values] = {}

    def read(self, name: str) -> Values:
        if name not in self.inputs:
            if operand(name).is_predicate or (place := len(self.inputs)) == MAX_INPUTS:
                raise Unknown
            self.inputs[name] = np.append(_CORNERS >> place & 1, _ARBITRARY[place])
        return self.inputs[name]

    def constant(self, bank: int, offsets: Values) -> Values:
        raise Unknown

    def active(self) -> Values:
        raise Unknown

    def watch(self, margin: Values) -> None:
        pass

    def fit(self, result: Values) -> Sum | None:
        result = np.broadcast_to(result, len(_CORNERS) + _ARBITRARY.shape[1])
        terms, rest = [], result
        for corner in range(1 << len(self.inputs)):
            if factor := int(signed(rest & WORD)[corner]):
                names = [name for place, name in enumerate(self.inputs) if corner >> place & 1]
                rest = rest - factor * prod(self.inputs[name] for name in names)
                terms.append((factor, tuple(map(_input, names))))
        return None if (rest & WORD).any() else tuple(terms)


def _address(instruction: Instruction) -> Sum | None:
    """Of an asynchronous copy, which has two, the global one."""
    places = instruction.addresses
    if not places or not (parts := address_terms(places[-1])):
        return None
    return tuple((1, (each.name(),)) if each.register else (each.number or 0, ()) for each in parts if each.number != 0)


@lru_cache(maxsize=1 << 15)
def formula(text: str) -> Formula:
    instruction, probe = Instruction(text), _Probe()
    with np.errstate(all="ignore"):
        results = {name: probe.fit(value) for name, value in evaluate(instruction, probe).items() if "R" in name}
    return Formula(
        results={name: terms for name, terms in results.items() if terms is not None},
        address=_address(instruction),
        sources=tuple(each.sign + each.text for each in instruction.sources),
    )
