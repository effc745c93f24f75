"""Every cause that a finding can name."""

from collections.abc import Mapping

from stallwise.analysis.findings.cause import Cause
from stallwise.analysis.findings.idle_causes import IDLE_CAUSES
from stallwise.analysis.findings.kernel_causes import KERNEL_CAUSES
from stallwise.analysis.findings.work_causes import WORK_CAUSES
from stallwise.schemas.findings import Level

CAUSES: Mapping[tuple[Level, str], Cause] = {
    (row.level, row.name): row for row in (*KERNEL_CAUSES, *IDLE_CAUSES, *WORK_CAUSES)
}
