"""What each SASS opcode computes, for those that addresses and branches are made of. Any other result is unknown.

A meaning gives the result that goes to a register, or None, and then those that go to predicates.
"""

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from stallwise.backends.nvidia.operands import (
    SIGN,
    WORD,
    WORD_BITS,
    Instruction,
    Sources,
    Threads,
    Unknown,
    Values,
    from_real,
    one,
    signed,
)

Results = tuple[Values | None, *tuple[Values, ...]]
Meaning = Callable[[Sources], Results]

LANES = np.arange(32)
_PREDICATES = 7
_COMPARISONS = {"LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge}
_COMPARISONS |= {"EQ": operator.eq, "NE": operator.ne}
_COMBINATIONS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}
_ROUNDINGS = {"TRUNC": np.trunc, "FLOOR": np.floor, "CEIL": np.ceil}
_FUNCTIONS: dict[str, Callable[[Values], Values]] = {"RCP": np.reciprocal, "SQRT": np.sqrt, "EX2": np.exp2}
_FUNCTIONS |= {"RSQ": lambda value: 1 / np.sqrt(value), "LG2": np.log2, "TANH": np.tanh}
_INTEGER_BITS = {"U8": 8, "S8": 8, "U16": 16, "S16": 16, "U32": 32, "S32": 32, "U64": 64, "S64": 64}


def _only(x: Sources, *understood: str) -> None:
    """A variant that is not understood must not pass for the plain instruction."""
    if not set(x.modifiers) <= set(understood):
        raise Unknown


def _unsigned(values: Values) -> Values:
    return values.view(np.uint64)


def _move(x: Sources) -> Results:
    return (x.long(0) if x.instruction.width == 2 else x.word(0),)


def _load_constant(x: Sources) -> Results:
    if x.instruction.width > 2:
        return (np.stack(np.broadcast_arrays(*(x.data[0].bits(x.threads, word) for word in range(4)))),)
    return (_narrowed(x, x.word(0)),) if x.has("U8", "S8", "U16", "S16") else _move(x)


def _narrowed(x: Sources, bits: Values) -> Values:
    kind = next((each for each in x.modifiers if each in _INTEGER_BITS), "S32")
    top = 1 << _INTEGER_BITS[kind] - 1
    return (bits & 2 * top - 1 ^ top) - top if kind[0] == "S" else bits & 2 * top - 1


def _with_carries(x: Sources, total: Values) -> Results:
    if all(each.text.endswith("PT") for each in x.instruction.results[1:]):
        return (total,)
    x.threads.watch(total - WORD)
    return total, total > WORD, total > 2 * WORD + 1


def _add(x: Sources) -> Results:
    _only(x, "X", "64", "U32", "S32")
    if x.has("64"):
        if x.has("X") or not all(each.text.endswith("PT") for each in x.instruction.results[1:]):
            raise Unknown
        addends = [x.long(place) for place in range(len(x.data))]
        x.threads.watch(reduce(operator.add, (each & WORD for each in addends)) - WORD)
        return (reduce(operator.add, addends),)
    return _with_carries(x, reduce(operator.add, map(x.addend, range(len(x.data)))) + x.carries())


def _multiply_add(x: Sources) -> Results:
    if not x.has("WIDE", "HI"):
        return (x.word(0) * x.word(1) + x.word(2) + x.carries(),)
    product, added = x.integer(0) * x.integer(1), x.long(2)
    x.threads.watch((product & WORD) + (added & WORD) - WORD)
    plain = product + added
    total = plain + x.carries()
    carry = (_unsigned(plain) < _unsigned(added)) | (_unsigned(total) < _unsigned(plain))
    return total >> WORD_BITS if x.has("HI") else total, carry


def _multiply(x: Sources) -> Results:
    _only(x, "U32", "WIDE", "HI")
    return (x.integer(0) * x.integer(1) >> WORD_BITS * x.has("HI"),)


def _scale_add(x: Sources) -> Results:
    _only(x, "HI", "X", "SX32")
    index, shift, negated = x.data[0].bits(x.threads), x.word(-1), x.data[0].sign
    if x.has("HI"):
        high = signed(index) >> WORD_BITS if x.has("SX32") else x.data[2].bits(x.threads)
        scaled = (high << WORD_BITS | index) << shift >> WORD_BITS & WORD
    else:
        scaled = index << shift & WORD
    scaled = (scaled ^ WORD) + (negated == "-") if negated else scaled
    return _with_carries(x, scaled + x.addend(1) + x.carries())


def _shift(x: Sources) -> Results:
    most = 64 if x.has("U64", "S64") else WORD_BITS
    count = x.word(1) & most - 1 if x.has("W") else np.minimum(x.word(1), most)
    both = x.word(2) << WORD_BITS | x.word(0)
    if x.has("L"):
        both = both << count
    else:
        both = both >> count if x.has("S32", "S64") else (_unsigned(both) >> _unsigned(count)).view(np.int64)
    return (both >> WORD_BITS if x.has("HI") else both,)


def _look_up(table: int, inputs: list[Values], zero: Values) -> Values:
    """Splits a truth table on its first input, whose bit is the highest of the table's index."""
    half = 1 << len(inputs) >> 1
    if table in (0, (1 << max(2 * half, 1)) - 1):
        return ~zero if table else zero
    low, high = table & (1 << half) - 1, table >> half
    unset = _look_up(low, inputs[1:], zero)
    return unset if low == high else unset ^ inputs[0] & _look_up(low ^ high, inputs[1:], zero)


def _logic(x: Sources) -> Results:
    _only(x, "LUT")
    bits = _look_up(int(x.word(3)[0]), [x.word(0), x.word(1), x.word(2)], one(0)) & WORD
    return (bits, (bits != 0) | x.flag(0)) if len(x.instruction.results) > 1 else (bits,)


def _predicate_logic(x: Sources) -> Results:
    *inputs, first, second = x.instruction.sources
    flags = [each.flag(x.threads) for each in inputs]
    return None, *(_look_up(table.number or 0, flags, one(False)) for table in (first, second))


def _set_predicates(x: Sources, holds: Values) -> Results:
    combine, other = next(_COMBINATIONS[each] for each in x.modifiers if each in _COMBINATIONS), x.flag(0)
    return None, combine(holds, other), combine(~holds, other)


def _compare(x: Sources) -> Results:
    left, right = x.integer(0), x.integer(1)
    margin = (left - right).view(np.int64)
    x.threads.watch(margin if x.has("S64", "U64") else signed(margin & WORD))
    holds = _COMPARISONS[x.modifiers[0]](left, right)
    return _set_predicates(x, np.where(left == right, x.flag(1), holds) if x.has("EX") else holds)


def _compare_reals(x: Sources) -> Results:
    double, test = x.instruction.name == "DSETP", x.modifiers[0]
    left, right = x.real(0, double), x.real(1, double)
    unordered = np.isnan(left) | np.isnan(right)
    if test in ("NAN", "NUM"):
        return _set_predicates(x, unordered == (test == "NAN"))
    return _set_predicates(x, np.where(unordered, test.endswith("U"), _COMPARISONS[test[:2]](left, right)))


def _select(x: Sources) -> Results:
    read = x.long if x.has("64") else x.word
    return (np.where(x.flag(0), read(0), read(1)),)


def _extreme(x: Sources, *values: Values) -> Results:
    _only(x, "U32", "S32", "U64", "S64", "RELU")
    x.threads.watch((values[0] - values[1]).view(np.int64))
    found = np.where(x.flag(0), reduce(np.minimum, values), reduce(np.maximum, values)).view(np.int64)
    return (np.maximum(found, 0) if x.has("RELU") else found,)


def _add_then_extreme(x: Sources) -> Results:
    total = x.word(0) + x.word(1) & WORD
    return _extreme(x, total if x.has("U32") else signed(total), x.integer(2))


def _permute(x: Sources) -> Results:
    _only(x)
    both, selectors, result = x.word(2) << WORD_BITS | x.word(0), x.word(1), one(0)
    for place in range(4):
        selector = selectors >> 4 * place
        byte = both >> 8 * (selector & 7) & 0xFF
        result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return (result,)


def _extend(x: Sources) -> Results:
    _only(x, "U32")
    span = 1 << np.minimum(x.word(1), WORD_BITS)
    kept = x.word(0) & span - 1
    return (kept if x.has("U32") else (kept ^ span >> 1) - (span >> 1),)


def _mask(x: Sources) -> Results:
    _only(x)
    return ((1 << np.minimum(x.word(1), WORD_BITS)) - 1 << np.minimum(x.word(0), WORD_BITS),)


def _leading_one(x: Sources) -> Results:
    _only(x, "U32", "SH")
    value = x.integer(0)
    place = np.frexp(np.where(value < 0, ~value, value))[1].astype(np.int64) - 1
    return (np.where(place < 0, place, WORD_BITS - 1 - place) if x.has("SH") else place,)


def _pack_predicates(x: Sources) -> Results:
    _only(x)
    chosen = x.data[2].number or 0
    packed = (x.threads.read(f"P{bit}") * (1 << bit) for bit in range(_PREDICATES) if chosen >> bit & 1)
    return (sum(packed, x.word(1) & ~chosen),)


def _real_result(x: Sources, value: Values, double: bool) -> Results:
    value = np.clip(np.nan_to_num(value), 0, 1) if x.has("SAT") else value
    if double:
        return (value.view(np.int64),)
    near = value.astype(np.float32)
    if x.has("RP", "RM", "RZ"):
        towards = np.float32(np.inf if x.has("RP") else -np.inf if x.has("RM") else 0)
        passed = near < value if x.has("RP") else near > value if x.has("RM") else np.abs(near) > np.abs(value)
        near = np.where(passed, np.nextafter(near, towards), near)
    return (from_real(near),)


def _arithmetic(function: Callable[..., Values], double: bool = False) -> Meaning:
    def meaning(x: Sources) -> Results:
        _only(x, "FTZ", "SAT", "RP", "RM", "RZ")
        return _real_result(x, function(*(x.real(place, double) for place in range(len(x.data)))), double)

    return meaning


def _rounded(x: Sources) -> Values:
    if x.has("F16", "BF16"):
        raise Unknown
    rounding = next((_ROUNDINGS[each] for each in x.modifiers if each in _ROUNDINGS), np.rint)
    return np.asarray(rounding(x.real(0, x.has("F64"))))


def _to_integer(x: Sources) -> Results:
    kind = next((each for each in x.modifiers if each in _INTEGER_BITS), "S32")
    span, is_signed = 2.0 ** _INTEGER_BITS[kind], kind[0] == "S"
    value = np.clip(np.nan_to_num(_rounded(x)), -span / 2 * is_signed, np.nextafter(span / (1 + is_signed), 0))
    return (value.astype(np.int64 if is_signed else np.uint64).view(np.int64),)


def _to_real(x: Sources) -> Results:
    if x.has("F16", "BF16"):
        raise Unknown
    value = x.integer(0) if x.has("S64", "U64") else _narrowed(x, x.word(0))
    return _real_result(x, value.astype(np.float64), x.has("F64"))


def _change_precision(x: Sources) -> Results:
    _only(x, "F32", "F64", "FTZ", "RP", "RM", "RZ")
    result, source = (each == "F64" for each in x.modifiers if each in ("F32", "F64"))
    return _real_result(x, x.real(0, source), result)


def _half_constant(x: Sources) -> Results:
    """Compilers load a constant as zero times zero, plus two halves."""
    if [each.number for each in x.data[:2]] != [0, 0] or x.has("BF16_V2", "F32"):
        raise Unknown
    high, low = (one(each.real).astype(np.float16).view(np.uint16) for each in x.data[2:] if each.real is not None)
    return (high.astype(np.int64) << 16 | low,)


def in_warps(values: Values) -> Values:
    """A row of lanes for each warp."""
    return values.reshape(-1, len(LANES))


def _by_warp(x: Sources, values: Values) -> Values:
    active = x.threads.active()
    return np.broadcast_to(values, active.size).reshape(active.shape)


def _vote(x: Sources) -> Results:
    active = x.threads.active()
    chosen = _by_warp(x, x.flag(0)) & active
    some, every = chosen.any(axis=1), (chosen == active).all(axis=1)
    outcome = {"ANY": some, "ALL": every, "EQ": every | ~some}[x.modifiers[0]]
    return (chosen @ (1 << LANES)).repeat(len(LANES)), outcome.repeat(len(LANES))


def _shuffle(x: Sources) -> Results:
    step, bounds = _by_warp(x, x.word(1)) & 31, _by_warp(x, x.word(2))
    segment = bounds >> 8 & 31
    limit = LANES & segment | bounds & 31 & ~segment
    lanes = {"IDX": LANES & segment | step & ~segment, "UP": LANES - step, "DOWN": LANES + step, "BFLY": LANES ^ step}
    source = lanes[x.modifiers[0]]
    valid = source >= limit if x.has("UP") else source <= limit
    return np.take_along_axis(_by_warp(x, x.word(0)), np.where(valid, source, LANES), 1).ravel(), valid.ravel()


def _elect(x: Sources) -> Results:
    first = x.threads.active().argmax(axis=1)
    return first.repeat(len(LANES)), (first[:, None] == LANES).ravel()


def _poll(x: Sources) -> Results:
    """Polling a barrier, or for registers, is waiting and not work, so it succeeds at once."""
    if not x.has("PHASECHK", "TRY_ALLOC"):
        raise Unknown
    return None, one(True)


MEANINGS: dict[str, Meaning] = {
    **dict.fromkeys(("MOV", "MOV32I", "S2R", "S2UR", "CS2R", "CS2UR", "R2UR"), _move),
    **dict.fromkeys(("LDC", "LDCU"), _load_constant),
    **dict.fromkeys(("IADD", "IADD3", "IADD32I", "VIADD"), _add),
    "IMAD": _multiply_add,
    "IMUL": _multiply,
    "LEA": _scale_add,
    "SHF": _shift,
    "LOP3": _logic,
    "PLOP3": _predicate_logic,
    "ISETP": _compare,
    "SEL": _select,
    **dict.fromkeys(("IMNMX", "VIMNMX", "VIMNMX3"), lambda x: _extreme(x, *map(x.integer, range(len(x.data))))),
    "VIADDMNMX": _add_then_extreme,
    "IABS": lambda x: (np.abs(signed(x.word(0))),),
    "PRMT": _permute,
    "SGXT": _extend,
    "BMSK": _mask,
    "POPC": lambda x: (np.bitwise_count(x.word(0)).astype(np.int64),),
    "FLO": _leading_one,
    "BREV": lambda x: ((x.word(0)[:, None] >> LANES & 1) @ (SIGN >> LANES),),
    "P2R": _pack_predicates,
    "R2P": lambda x: (None, *(x.word(0) >> bit & 1 == 1 for bit in range(_PREDICATES))),
    "FADD": _arithmetic(operator.add),
    "FMUL": _arithmetic(operator.mul),
    "FFMA": _arithmetic(lambda a, b, c: a * b + c),
    "DADD": _arithmetic(operator.add, double=True),
    "DMUL": _arithmetic(operator.mul, double=True),
    "DFMA": _arithmetic(lambda a, b, c: a * b + c, double=True),
    "FSEL": lambda x: (from_real(np.where(x.flag(0), x.real(0), x.real(1))),),
    "FMNMX": lambda x: (from_real(np.where(x.flag(0), np.fmin(x.real(0), x.real(1)), np.fmax(x.real(0), x.real(1)))),),
    **dict.fromkeys(("FSETP", "DSETP"), _compare_reals),
    "FCHK": lambda x: (None, one(False)),  # whether a division needs its slow path
    "MUFU": lambda x: (from_real(_FUNCTIONS[".".join(x.modifiers)](x.real(0))),),
    "FRND": lambda x: _real_result(x, _rounded(x), x.has("F64")),
    "F2I": _to_integer,
    **dict.fromkeys(("I2F", "I2FP"), _to_real),
    "F2F": _change_precision,
    "HFMA2": _half_constant,
    **dict.fromkeys(("VOTE", "VOTEU"), _vote),
    "SHFL": _shuffle,
    "ELECT": _elect,
    **dict.fromkeys(("SYNCS", "USETMAXREG"), _poll),
}


def meaning_of(instruction: Instruction) -> Meaning | None:
    """An opcode for uniform registers has a U before that for the others."""
    return MEANINGS.get(instruction.name) or MEANINGS.get(instruction.name.removeprefix("U"))


def evaluate(instruction: Instruction, threads: Threads, sources: type[Sources] = Sources) -> dict[str, Values]:
    """The results by register or predicate. Those that are left out are unknown."""
    if not (meaning := meaning_of(instruction)):
        return {}
    try:
        data, *flags = meaning(sources(instruction, threads))
    except (Unknown, LookupError, ValueError, StopIteration):  # also a form of the opcode that is new to us
        return {}
    names = [each.text for each in instruction.results if each.is_predicate]
    if instruction.name == "R2P":
        names = [f"P{bit}" for bit in range(_PREDICATES)]
    results = dict(zip(names, flags, strict=False))
    target = next((each for each in instruction.results if each.register), None)
    if target and data is not None:
        words = data if data.ndim > 1 else [data, data >> WORD_BITS] if instruction.width == 2 else [data]
        results |= {target.name(place): word & WORD for place, word in enumerate(words)}
    return results
