"""The bandwidth of a plain copy on the GPU: what a kernel that moves as many bytes can hope for."""

import json
import re
from pathlib import Path

from stallwise.hosts.local import Host
from stallwise.hosts.shipping import ship_once
from stallwise.hosts.standalone.copy_probe import MARK
from stallwise.schemas.errors import CaptureError
from stallwise.schemas.vendors import TRAITS, Vendor

PROBE_TIMEOUT_S = 60.0
MIN_PROBE_TIMEOUT_S = 20.0  # under a shorter deadline, which was meant for the program
SHOWN_OUTPUT_CHARACTERS = 200


def measure_copy(vendor: Vendor, moved_bytes: int, host: Host, cache: Path) -> float:
    """GB/s, read plus written, on the first GPU that `host` sees. A copy too large for free memory is cut to fit."""
    script = ship_once("stallwise.hosts.standalone.copy_probe", cache)
    # The options keep the user's modules from shadowing the standard library, and skip slow site packages.
    runtime = TRAITS[vendor].runtime
    timeout_s = min(PROBE_TIMEOUT_S, max(host.timeout_s, MIN_PROBE_TIMEOUT_S))
    finished = host.ask([host.python, "-EsS", str(script), runtime, str(int(moved_bytes))], timeout_s)
    if line := re.search(rf"{MARK}(\{{.*\}})", finished.output):
        result = json.loads(line[1])
        if "gbps" in result:
            return float(result["gbps"])
        cause = result["error"]
    elif finished.timed_out:
        cause = f"no answer within {timeout_s:.0f} s"
    else:
        cause = (
            f"the probe ended with code {finished.code} {finished.output.strip()[-SHOWN_OUTPUT_CHARACTERS:]}".strip()
        )
    raise CaptureError(
        f"The copy baseline could not be measured: {cause}. Check with detect_gpu that the GPU is usable."
    )
