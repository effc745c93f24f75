"""Which of a model's modules work belongs to, and the names of the modules, with repeated layers under one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stallwise.analysis.caching import once_each
from stallwise.analysis.intervals import Ints
from stallwise.analysis.timeline.nesting import passes_of
from stallwise.analysis.timeline.work import by_identity, looked_up
from stallwise.schemas.timeline import NO_ROW, Module, ModulePath, StackFrame, Timeline
from stallwise.schemas.units import shorten

MAX_NAME_CHARACTERS = 120
NEARLY_ALL = 0.8
_NEVER_CALLED = {"ModuleList", "ModuleDict"}
_CONTAINERS = {*_NEVER_CALLED, "Sequential"}
_WRAPPED_AS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
_WRAPPERS = {
    *("OptimizedModule", "DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "CheckpointWrapper"),
    *("DeepSpeedEngine", "Float16Module"),
}

Label = tuple[str, ...]  # the parts of a row's name, from the outermost module's class


def _unwrapped(path: ModulePath) -> ModulePath:
    """What a wrapper holds takes the wrapper's place."""
    kept: list[Module] = []
    for module in path:
        if kept and (module.name in _WRAPPED_AS or kept[-1].kind in _WRAPPERS):
            module = Module(kept.pop().name, module.kind)
        kept.append(module)
    return tuple(kept)


def _repeated(holder: str, numbered: set[Module], composite: set[str]) -> str | None:
    """The class of the repeated layers among a module's numbered children.

    Two convolutions of a Sequential are different layers. Only a ModuleList of one class repeats such a plain one.
    """
    counts = Counter(each.kind for each in sorted(numbered) if each.kind not in _WRAPPERS)
    if holder != "ModuleList" or len(counts) > 1:
        counts = Counter({kind: count for kind, count in counts.items() if kind in composite - _CONTAINERS})
    return next((kind for kind, count in counts.most_common(1) if count > 1), None)


def _labels(paths: list[ModulePath]) -> list[Label]:
    labels: list[Label] = [()] * len(paths)
    for depth in range(max(map(len, paths), default=0)):
        siblings: defaultdict[Label, list[int]] = defaultdict(list)
        for at, path in enumerate(paths):
            if len(path) > depth:
                siblings[labels[at]].append(at)
        for parent, rows in siblings.items():
            numbered = {paths[at][depth] for at in rows if (paths[at][depth].name or "").isdigit()}
            composite = {paths[at][depth].kind for at in rows if len(paths[at]) > depth + 1}
            repeated = _repeated(paths[rows[0]][depth - 1].kind, numbered, composite) if depth else None
            layers = {each.name for each in numbered if each.kind == repeated}
            classes = Counter(each.name for each in numbered if each.kind not in _WRAPPERS)
            for at in rows:
                name, kind = paths[at][depth]
                if classes[name] > 1:  # layers of two models of one class, such as two Sequentials
                    name = f"{name}({kind})"
                labels[at] = (*parent, "*" if name in layers else name or kind)
    return labels


@dataclass(frozen=True)
class Modules:
    """A module is a number: an index into `paths` and `labels`. Those that hold others have numbers too."""

    paths: list[ModulePath]  # without wrappers
    labels: list[Label]
    of_operators: Ints  # a backward one has its forward one's
    of_calls: Ints
    root: str | None  # the only outermost module that holds others, which names leave out

    @cached_property
    def names(self) -> NDArray[np.object_]:
        """With None at the end, for NO_ROW."""
        # A mere number is no name, so the layers of an outermost Sequential keep its class.
        is_plain = (label[0] == self.root and label[1:] and label[1][0] not in "*0123456789" for label in self.labels)
        labels = (label[1:] if plain else label for label, plain in zip(self.labels, is_plain, strict=True))
        return np.array([*(shorten(".".join(label), MAX_NAME_CHARACTERS) for label in labels), None], object)

    @cached_property
    def _numbers(self) -> dict[ModulePath, int]:
        return {path: module for module, path in enumerate(self.paths)}

    @cached_property
    def _classes(self) -> set[str]:
        return {each.kind for path in self.paths for each in path}

    def instances_in(self, stack: Sequence[StackFrame]) -> tuple[str, ...]:
        """A traced stack has a frame for each module that is being called, such as Linear_3. Outermost first."""
        functions = (frame.function for frame in reversed(stack) if not frame.file)
        return tuple(each for each in functions if each.rpartition("_")[0] in self._classes)

    def in_stack(self, stack: Sequence[StackFrame]) -> int:
        path = tuple(Module(None, each.rpartition("_")[0]) for each in self.instances_in(stack))
        return self._numbers.get(_unwrapped(path), NO_ROW)

    def lineage(self, module: int) -> list[int]:
        """The modules that called it, outermost first, and itself."""
        path = self.paths[module] if module != NO_ROW else ()
        return [self._numbers[path[: at + 1]] for at, each in enumerate(path) if each.kind not in _NEVER_CALLED]

    def around(self, one: int, other: int) -> int:
        """The innermost module that holds both, or NO_ROW."""
        return [NO_ROW, *(each for each in self.lineage(one) if each in self.lineage(other))][-1]

    def holding(self, weights: Mapping[int, float]) -> str | None:
        """The name of the innermost module with nearly all the weight; or the class, if that says more."""
        within: defaultdict[Label, float] = defaultdict(float)
        by_kind: defaultdict[str, float] = defaultdict(float)
        examples = {}
        for module, weight in weights.items():
            if module != NO_ROW and weight:
                by_kind[self.paths[module][-1].kind] += weight
                for each in self.lineage(module):
                    within[self.labels[each]] += weight
                    examples[self.labels[each]] = each
        least = NEARLY_ALL * sum(weights.values())
        label = max((each for each in within if within[each] > least), key=len, default=())
        kind = next((each for each in by_kind if by_kind[each] > least), None)
        return self.names[examples[label]] if label and kind in (None, self.paths[examples[label]][-1].kind) else kind


def _numbered(table: pd.DataFrame, known: dict[ModulePath, int]) -> Ints:
    paths, codes = by_identity(table["module"].to_numpy())
    numbers = [known.setdefault(_unwrapped(path), len(known)) if path else NO_ROW for path in paths]
    return np.array(numbers, np.int64)[codes]


def _in_whole_model(part: ModulePath, near: ModulePath, whole: Iterable[ModulePath]) -> ModulePath:
    """A layer that is recomputed in the backward pass is called from no other module, so its path may lack a start."""

    def shared(path: ModulePath) -> int:
        return next((at for at, (one, other) in enumerate(zip(path, near, strict=False)) if one != other), len(near))

    kinds = [each.kind for each in part]
    alike = (path for path in whole if [each.kind for each in path[-len(part) :]] == kinds)
    return max(alike, key=shared, default=part)


@once_each
def modules_of(timeline: Timeline) -> Modules:
    known: dict[ModulePath, int] = {}
    own, of_calls = (_numbered(table, known) for table in (timeline.operators, timeline.calls))
    passes, paths = passes_of(timeline), list(known)
    whole = {paths[at]: at for at in np.unique(own[~passes.backward]).tolist() if at != NO_ROW}
    partial = np.flatnonzero(passes.backward & (own != NO_ROW) & ~np.isin(own, list(whole.values())))
    pairs, codes = np.unique([own[partial], looked_up(own, passes.forward[partial])], axis=1, return_inverse=True)
    found = [_in_whole_model(paths[part], paths[near] if near != NO_ROW else (), whole) for part, near in pairs.T]
    own[partial] = np.array([known[path] for path in found], np.int64)[codes.ravel()]
    of_operators = own[passes.source]
    by_operator = looked_up(of_operators, timeline.calls["operator"].to_numpy())
    of_calls = np.where(np.isin(of_calls, [NO_ROW, *pairs[0]]) & (by_operator != NO_ROW), by_operator, of_calls)

    used = np.setdiff1d(np.union1d(of_operators, of_calls), NO_ROW)
    roots = {paths[at][0].name or paths[at][0].kind for at in used if paths[at][1:]}
    paths = list(dict.fromkeys([*paths, *(path[:depth] for path in paths for depth in range(1, len(path)))]))
    return Modules(paths, _labels(paths), of_operators, of_calls, roots.pop() if len(roots) == 1 else None)


def module_of_ops(timeline: Timeline) -> Ints:
    """A module for each GPU operation, or NO_ROW."""
    return looked_up(modules_of(timeline).of_calls, timeline.gpu_ops["origin"].to_numpy())
