"""Which libraries a user's files import, read from their source."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

# Slow to import, and known to leave the GPU alone until they are used, so that a process may fork after importing them.
# torch.utils.cpp_extension is not among them: it asks CUDA for its devices as it is imported.
FORK_SAFE = ("numpy", "torch", "torch._dynamo", "triton", "triton.language", "cupy", "jax", "jax.numpy")
# These usually leave the GPU alone too, with the modules that they import on first use. Whoever forks has to look.
_MODEL_LIBRARIES = {
    "transformers": ("transformers.modeling_utils", "transformers.generation.utils"),
    "torch": ("torch._dynamo",),
    **dict.fromkeys(("numpy", "torchvision", "timm", "peft", "accelerate", "diffusers", "torch_geometric"), ()),
    **dict.fromkeys(("lightning", "pytorch_lightning", "torchmetrics"), ()),
}
_STARTS_DRIVER = "torch.utils.cpp_extension"
_NEED_DYNAMO = ("optim", "compile")  # PyTorch imports its compiler for these, which takes as long as PyTorch does
MAX_SCANNED_FILES = 200
_SETS_ENVIRONMENT = ("environ.setdefault", "environ.update", "environ.pop", "putenv")


def _nodes(file: Path) -> list[ast.AST]:
    """A file that cannot be read has none: running it tells why."""
    try:
        return list(ast.walk(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []


def _imports(nodes: list[ast.AST]) -> Iterator[tuple[int, int, str]]:
    """The line, the leading dots and the name of each."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((node.lineno, 0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield node.lineno, node.level, ".".join(filter(None, [node.module, alias.name]))


def _prepares_imports(nodes: list[ast.AST], libraries: tuple[str, ...]) -> bool:
    """Whether the file sets a variable, or puts a folder first, for an import further down."""
    last = max((line for line, _, _ in _imports(nodes)), default=0)
    last_library = max((line for line, _, name in _imports(nodes) if name.split(".")[0] in libraries), default=0)
    for node in nodes:
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            if node.lineno <= last and ast.unparse(node.value).endswith("environ"):
                return True
        elif isinstance(node, ast.Call) and node.lineno <= last:
            called = ast.unparse(node.func)
            if called.endswith(_SETS_ENVIRONMENT) or (called == "sys.path.insert" and node.lineno <= last_library):
                return True
    return False


def _local_files(folder: Path, name: str) -> Iterator[Path]:
    for part in name.split("."):
        yield from filter(Path.is_file, [folder / f"{part}.py", folder / part / "__init__.py"])
        folder /= part


def _named(files: list[Path], libraries: tuple[str, ...]) -> list[str]:
    """What these files, and the local modules that they import, name, in that order.

    That is nothing where importing the libraries first would change what the files do.
    """
    named: dict[str, None] = {}
    needs_dynamo = False
    queue = [(file, file.parent) for file in files]
    for file, root in queue:
        if _prepares_imports(nodes := _nodes(file), libraries):
            return []
        if any(getattr(node, field, None) in _NEED_DYNAMO for node in nodes for field in ("attr", "id")):
            needs_dynamo = True
        for _, level, name in _imports(nodes):
            folder = file.parent.joinpath(*[".."] * (level - 1)).resolve() if level else root
            local = list(_local_files(folder, name))
            if local and not level and name.split(".")[0] in {*libraries, *sys.stdlib_module_names}:
                return []
            if len(queue) < MAX_SCANNED_FILES:
                queue += [(each, root) for each in local if (each, root) not in queue]
            if not level:
                named[name] = None
    if needs_dynamo and any(name.split(".")[0] == "torch" for name in named):
        named["torch._dynamo"] = None
    return list(named)


def installed_imports(files: list[Path]) -> list[str]:
    """The libraries that are worth preloading for these files."""
    named = _named(files, FORK_SAFE)
    return [library for library in FORK_SAFE if any(f"{name}.".startswith(f"{library}.") for name in named)]


def imports_to_share(script: Path) -> list[str]:
    """What the runs of a model's script can import once for all, down to each name that it takes from a library."""
    named = [name for name in _named([script], tuple(_MODEL_LIBRARIES)) if not name.startswith(_STARTS_DRIVER)]
    shared = [name for name in named if name.split(".")[0] in _MODEL_LIBRARIES]
    return list(dict.fromkeys([*shared, *(late for name in shared for late in _MODEL_LIBRARIES[name.split(".")[0]])]))
