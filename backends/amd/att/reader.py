"""From a path to a Profile with one launch for each kernel of each traced dispatch."""

import os
from pathlib import Path

from stallwise.backends.amd.att.companions import Companions
from stallwise.backends.amd.att.decoder import NoDecoder, decode_raw
from stallwise.backends.amd.att.dispatch import DispatchFolder, TracedKernel
from stallwise.backends.amd.att.listing import read_code_json, read_stats
from stallwise.backends.amd.att.tree import DISPATCH_NAME, Found, find, folder_of_stats, is_code_json, is_part
from stallwise.schemas.errors import InputError
from stallwise.schemas.profile import Profile, launch_table


def _launch_order(path: Path) -> tuple[int, Path]:
    name = DISPATCH_NAME.search(path.name)
    return int(name[2]) if name else 0, path


def companions_of(path: Path) -> Companions:
    """Under another name a dispatch may have been moved, and then the folders around it are not its run's."""
    return Companions(path.parent, depth=1 if DISPATCH_NAME.search(path.name) else 0)


def consulted(path: Path) -> list[Path]:
    """What reading this path takes from outside it."""
    if path.suffix.lower() == ".att":  # the decoder looks for a listing in its folder, and in the one above
        listings = ("*.csv", "*/*.csv", "code.json", "*/code.json", "../stats_ui_output_*", "../ui_output_*/code.json")
        return [*companions_of(path).files, *(each for pattern in listings for each in path.parent.glob(pattern))]
    folders = (path, path.parent, folder_of_stats(path))
    decoded = [folder for folder in folders if os.path.isfile(folder / "filenames.json")][:1]
    parts = decoded or ([path] if is_part(path) else [])
    return [each for part in parts for each in (part, *companions_of(part).files) if each != path]


def _open(paths: list[Path]) -> list[DispatchFolder]:
    companions: dict[Companions, Companions] = {}  # the dispatches of a run share theirs, and search for them once
    dispatches = []
    for path in sorted(paths, key=_launch_order):
        if path.is_dir():
            lines = read_code_json(path / "code.json")
        else:
            lines = read_code_json(path) if is_code_json(path) else read_stats(path)
        beside = companions_of(path)
        dispatches.append(DispatchFolder(path, lines, companions.setdefault(beside, beside)))
    return dispatches


def _dispatches(found: Found) -> tuple[list[DispatchFolder], list[str]]:
    if found.decoded or not found.raw:
        return _open(found.decoded or found.listings), []
    try:
        return decode_raw(found.raw)
    except NoDecoder:
        if not found.listings:
            raise
    return _open(found.listings), ["The raw .att files were not read, because ROCm's trace decoder was not found."]


def _notes(dispatches: list[DispatchFolder]) -> list[str]:
    notes = [note for beside in dict.fromkeys(each.companions for each in dispatches) for note in beside.log_notes()]
    notes += [note for dispatch in dispatches for note in dispatch.notes()]
    if empty := sum(not dispatch.kernels for dispatch in dispatches):
        notes.append(
            f"{empty} of {len(dispatches)} dispatches had no wave on the traced compute unit, and are left out."
        )
    agents = {name[1] for dispatch in dispatches if (name := DISPATCH_NAME.search(dispatch.path.name))}
    if len(agents) > 1:
        notes.append(f"The dispatches come from {len(agents)} different GPUs or runs. Pick one with `launch`.")
    return notes


def read(path: Path) -> Profile | None:
    """Takes a capture's folder, one decoded folder, or a single file of either. None means not a thread trace."""
    if not (found := find(path.absolute())):
        return None
    dispatches, notes = _dispatches(found)
    traced = [TracedKernel(dispatch, kernel) for dispatch in dispatches for kernel in dispatch.kernels]
    if not traced and any(dispatch.has_unresolved for dispatch in dispatches):
        raise InputError(
            f"In {path}, no record of the trace matches the code beside it. Capture again into a fresh folder."
        )
    if not traced:
        raise InputError(
            f"In {path}, no wave was traced: the kernel did not run on the traced compute unit, so this says nothing "
            "about its stalls. Capture again with a wider shader_engine_mask such as 0xFFFFFFFF, or another target_cu."
        )
    archs = {each.dispatch.device.arch for each in traced} - {None}
    if len(archs) > 1 or len({each.dispatch.generation for each in traced} - {None}) > 1:
        raise InputError(f"{path} holds thread traces of different GPU models. Pass the folder of one of them.")
    return Profile(
        device=traced[0].dispatch.device,
        launches=launch_table(kernel=[each.kernel.name for each in traced], block=[each.block for each in traced]),
        measurements=[each.measurement(launch) for launch, each in enumerate(traced)],
        notes=list(dict.fromkeys(found.notes + notes + _notes(dispatches))),
        files=found.files,
    )
