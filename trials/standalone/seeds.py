"""Random generators: giving every process the same numbers, and every round new ones."""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

_SEEDS = 1 << 31
_GENERATORS = {
    "random": ("Random",),
    "numpy.random": ("Generator", "RandomState"),
    "torch": ("Generator",),
    "cupy.random": ("RandomState",),
}
_TAKE_A_SEED = {
    "random": ("seed",),
    "numpy.random": ("seed", "default_rng"),
    "torch": ("manual_seed",),
    "torch.cuda": ("manual_seed", "manual_seed_all"),
    "cupy.random": ("seed", "default_rng"),
    "jax.random": ("key", "PRNGKey"),
}


def _loaded(names: dict[str, tuple[str, ...]]) -> list[tuple[Any, str]]:
    modules = ((sys.modules.get(module), name) for module in names for name in names[module])
    return [(module, name) for module, name in modules if hasattr(module, name)]


def is_generator(value: Any) -> bool:
    kinds = (getattr(module, name) for module, name in _loaded(_GENERATORS))
    return any(isinstance(kind, type) and isinstance(value, kind) for kind in kinds)


def _seed_new_generators(numpy_random: Any) -> None:
    """`default_rng()` would take its seed from the system."""
    make = numpy_random.default_rng
    if not hasattr(make, "__wrapped__"):

        @functools.wraps(make)
        def default_rng(seed: Any = None) -> Any:
            return make(random.getrandbits(64) if seed is None else seed)

        numpy_random.default_rng = default_rng


def seed_library(name: str, seed: int) -> None:
    library = sys.modules[name]
    if name == "numpy":
        library.random.seed(seed)
        _seed_new_generators(library.random)
    elif name == "torch":
        library.manual_seed(seed)
    elif name == "cupy" and library.is_available():
        library.random.seed(seed)


def seed_all(seed: int, own: Iterable[Any] = ()) -> None:
    """The global generators of the libraries that are loaded, and those of the user's own."""
    random.seed(seed)
    for name in ("numpy", "torch", "cupy"):
        if name in sys.modules:
            seed_library(name, seed % _SEEDS)
    for generator in own:
        if hasattr(generator, "bit_generator"):
            generator.bit_generator.state = type(generator.bit_generator)(seed + 1).state
        else:
            getattr(generator, "manual_seed", generator.seed)((seed + 1) % _SEEDS)


def generator_states(own: Iterable[Any]) -> list[Any]:
    """They differ after a call that drew random numbers."""
    states: list[Any] = [random.getstate()]
    generators = list(own)
    if "numpy" in sys.modules:
        generators.append(sys.modules["numpy"].random.get_state())
    if torch := sys.modules.get("torch"):
        generators += [torch.default_generator, *torch.cuda.default_generators]
    for each in generators:
        with contextlib.suppress(Exception):
            states.append(each.get_state().tolist() if hasattr(each, "manual_seed") else pickle.dumps(each))
    return states


@contextlib.contextmanager
def shifted_seeds(shift: int) -> Iterator[None]:
    """Code that names a seed of its own gets another."""

    def shifted(function: Any) -> Any:
        def with_other_seed(*arguments: Any, **named: Any) -> Any:
            moved = [(each + shift) % _SEEDS if type(each) is int else each for each in arguments]
            if type(named.get("seed")) is int:
                named["seed"] = (named["seed"] + shift) % _SEEDS
            return function(*moved, **named)

        return with_other_seed

    replaced = [(module, name, shifted(getattr(module, name))) for module, name in _loaded(_TAKE_A_SEED)]
    for module, name in _loaded({"torch": ("Generator",), "numpy.random": ("RandomState",)}):
        kind, seeding = getattr(module, name), "manual_seed" if name == "Generator" else "__init__"
        members = {seeding: shifted(getattr(kind, seeding)), "__module__": module.__name__}
        replaced.append((module, name, type(name, (kind,), members)))
    with contextlib.ExitStack() as stack:
        for module, name, replacement in replaced:
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, replacement)
        yield
