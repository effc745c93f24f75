"""An .nsys-rep report. Its format is closed, so nsys itself converts it."""

import shlex
import shutil
import subprocess
from pathlib import Path

from stallwise.backends.failures import quote
from stallwise.backends.nvidia.nsys.database import Session, read_database
from stallwise.backends.other_formats import refuse_wrapped
from stallwise.hosts.scratch import scratch_folder
from stallwise.schemas.errors import InputError

SUFFIXES = (".nsys-rep", ".qdrep")
MAX_EXPORT_S = 600


def _export_arguments(report: Path, output: Path) -> list[str]:
    return ["export", "--type", "sqlite", "--output", str(output), str(report)]


def read_report(path: Path) -> Session:
    refuse_wrapped(path)
    report = path.absolute()
    by_hand = shlex.join(["nsys", *_export_arguments(report, report.with_suffix(".sqlite"))])
    remedy = f"Run `{by_hand}` with an nsys at least as new as the one that recorded it, and pass the .sqlite file."
    if not (nsys := shutil.which("nsys")):
        raise InputError(f"{path} is a report that only Nsight Systems reads, and nsys is not on PATH. {remedy}")
    with scratch_folder() as folder:
        output = Path(folder, "export.sqlite")
        try:
            ended = subprocess.run(
                [nsys, *_export_arguments(report, output)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=MAX_EXPORT_S,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise InputError(f"nsys took over {MAX_EXPORT_S} s to export {path}. {remedy}") from None
        except OSError as error:
            raise InputError(f"{nsys} could not be started to export {path} ({error.strerror}). {remedy}") from None
        if not ended.returncode and output.is_file() and (session := read_database(output, path)):
            return session
    said = quote(" ".join((ended.stderr.strip() or ended.stdout).split())) or "nothing"
    raise InputError(f"nsys could not export {path}, which may be cut short or too new. It said: {said} {remedy}")
