"""Copies of the skills, for clients that read them from disk."""

import hashlib
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from stallwise.hosts.disk import write_atomically
from stallwise.schemas.errors import InputError
from stallwise.tools.read_guide.pages import SKILLS

RECEIPT = ".stallwise-skills.json"  # a digest of each file as installed, which tells an old copy from an edited one

Outcome = Literal["written", "unchanged", "kept"]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _install_page(page: bytes, copy: Path, installed_digest: str | None) -> Outcome:
    present = copy.read_bytes() if copy.exists() else None
    if present == page:
        return "unchanged"
    if copy.is_symlink() or (present is not None and _digest(present) != installed_digest):
        return "kept"
    copy.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(copy, page)
    return "written"


def install(folder: Path) -> dict[str, Outcome]:
    """Copies each page, unless a file that the user wrote or edited has its place."""
    receipt, digests_type = folder / RECEIPT, TypeAdapter(dict[str, str])
    outcomes: dict[str, Outcome] = {}
    try:
        digests = digests_type.validate_json(receipt.read_bytes()) if receipt.exists() else {}
        for source in sorted(SKILLS.rglob("*.md")):
            name, page = source.relative_to(SKILLS).as_posix(), source.read_bytes()
            outcomes[name] = _install_page(page, folder / name, digests.get(name))
            if outcomes[name] != "kept":
                digests[name] = _digest(page)
        write_atomically(receipt, digests_type.dump_json(digests, indent=1))
    except ValidationError:
        raise InputError(f"{receipt} is damaged. Delete it and install again; files that differ are kept.") from None
    except OSError as error:
        raise InputError(f"Cannot install to {error.filename}: {error.strerror}. Name a writable folder.") from None
    return outcomes
