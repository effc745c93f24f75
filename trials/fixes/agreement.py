"""Whether a run's first step agrees with the baseline's, as far as its precision allows."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from stallwise.trials.standalone.fixes.facts import Facts
from stallwise.trials.standalone.fixes.first_step import SKETCHES_FILE
from stallwise.trials.standalone.fixes.switches import SWITCHES
from stallwise.trials.standalone.tolerances import BFLOAT16, FLOAT32, TF32, Precision

OUTPUT_ROUNDINGS = 8
# Rounding flips the sign of some activations, and so moves a gradient by about the root of its own size.
GRADIENT_ROOTS = 3
LEAST_LIMITS = {"outputs": 1e-3, "gradients": 1e-2}
# A tensor far below its group's median size is noise: a loss near 0, or the gradient of a bias before a normalisation.
SMALL = {"outputs": 0.1, "gradients": 0.5}
DISTURBED_FACTOR = 3  # times what one rounding of the weights does to the baseline itself
# However sensitive the model is. In training, bfloat16 moves the outputs of an untrained ResNet-50 by about a quarter.
MOST_OUTPUT_ERROR, MOST_IN_TRAINING = 0.15, 0.5
TWIN_FACTOR = 3  # cuDNN may choose other kernels in a second run


class Distance(NamedTuple):
    error: float  # infinite where the tensors cannot be compared
    said: str
    broken: bool = False  # whatever the tolerance


class Check(NamedTuple):
    checked: bool
    error: float | None = None
    wrong: str | None = None
    doubt: str | None = None  # it differs, but that need not be the switch's fault
    remark: str | None = None


Sketches = dict[str, Any]
Distances = dict[str, Distance]  # the largest of each group


def read_sketches(folder: Path) -> Sketches | None:
    file = folder / SKETCHES_FILE
    return json.loads(file.read_text()) if file.exists() else None


def _size(sketch: Sketches, group: str) -> tuple[float, float]:
    """Outputs compare by their mean element, and gradients whole. The second is what the norm was divided by."""
    scale = math.sqrt(math.prod(sketch["shape"])) if group == "outputs" else 1.0
    return sketch["norm"] / scale, scale


def _distance(name: str, expected: Sketches, got: Sketches | None, group: str, least_size: float) -> Distance:
    if got is None:
        return Distance(math.inf, f"{name} is missing", broken=group == "gradients")
    if got["shape"] != expected["shape"]:
        return Distance(math.inf, f"{name} has the shape {got['shape']}, and not {expected['shape']}")
    if got["not_finite"] and not expected["not_finite"]:
        return Distance(math.inf, f"{name} has {got['not_finite']} values that are NaN or infinite", broken=True)
    size, scale = _size(expected, group)
    error = math.dist(expected["values"], got["values"]) / scale / (max(size, least_size) or 1.0)
    return Distance(error, f"{name} differs by {100 * error:.3g}%")


def distances(expected: Sketches, got: Sketches) -> Distances:
    found = {}
    for group, small in SMALL.items():
        # Gradients overflow in fp16 until a scaler has found its scale.
        usable = {name: each for name, each in expected[group].items() if group == "outputs" or not each["not_finite"]}
        if sizes := [size for each in usable.values() if (size := _size(each, group)[0])]:
            least = small * median(sizes)
            each = (_distance(name, one, got[group].get(name), group, least) for name, one in usable.items())
            found[group] = max(each, key=lambda distance: (distance.broken, distance.error))
    return found


def precision_of(facts: Facts, switches: Sequence[str]) -> Precision:
    """Where the program rounds coarsely already, another order of operations shows as much."""
    own = BFLOAT16 if facts.narrow else TF32 if facts.settings.get("tf32") or facts.tf32_convolutions else FLOAT32
    return max([own, *filter(None, (SWITCHES[name].precision for name in switches))], key=lambda each: each.epsilon)


def _usual_limits(precision: Precision) -> dict[str, float]:
    limits = {"outputs": OUTPUT_ROUNDINGS * precision.epsilon, "gradients": GRADIENT_ROOTS * precision.epsilon**0.5}
    return {group: max(limit, LEAST_LIMITS[group]) for group, limit in limits.items()}


def why_unchecked(reference: Sketches | None, twin: Sketches | None, precision: Precision) -> str | None:
    """`twin` is of a second run of the unchanged program."""
    if not reference or not twin or not (found := distances(reference, twin)):
        return "It is unchecked: the first step gave no tensors to compare."
    limits, outputs = _usual_limits(precision), found.get("outputs", Distance(0.0, ""))
    worst = outputs if outputs.error > TWIN_FACTOR * limits["outputs"] else None
    if not outputs.error and "gradients" in found and found["gradients"].error > limits["gradients"]:
        worst = found["gradients"]
    return worst and f"It is unchecked: between two runs of the unchanged program, {worst.said}."


def check(
    reference: Sketches, got: Sketches, precision: Precision, is_lossy: bool, disturbed: Callable[[], Sketches | None]
) -> Check:
    """`disturbed` runs the baseline with each weight moved by one rounding, which shows how sensitive the model is."""
    found, limits = distances(reference, got), _usual_limits(precision)
    error = max(each.error for each in found.values())
    if broken := next((each for each in found.values() if each.broken), None):
        return Check(True, wrong=f"In the first step, {broken.said}.")
    if not (over := [group for group, each in found.items() if each.error > limits[group]]):
        return Check(True, error)
    if error == math.inf:
        said = max(found.values()).said
        return Check(False, doubt=f"In the first step, {said}, so it cannot be compared with the baseline.")
    if other := disturbed():
        for group, each in distances(reference, other).items():
            limits[group] = max(limits[group], DISTURBED_FACTOR * each.error if each.error < math.inf else 0)
    most = MOST_IN_TRAINING if reference["gradients"] else MOST_OUTPUT_ERROR
    is_too_sensitive = "outputs" in over and most < found["outputs"].error <= limits["outputs"]
    limits["outputs"] = min(limits["outputs"], most)
    if not (beyond := [group for group in over if found[group].error > limits[group]]):
        said = max(found[group] for group in over).said
        return Check(
            True, error, remark=f"The model is sensitive: {said}, and rounding its weights does about as much."
        )
    said = (
        f"In the first step, {found[beyond[0]].said}, where {precision.name} explains {100 * limits[beyond[0]]:.2g}%."
    )
    if reference["draws"] and reference["draws"] != got["draws"]:
        return Check(False, error, doubt=f"{said} But the model drew other random numbers, which may be why.")
    if is_too_sensitive and not is_lossy:
        return Check(False, error, doubt=f"{said} But rounding the baseline's weights does as much.")
    return Check(True, error, wrong=said)
