"""The names of a report's files."""

TEXT = "bottleneck_report.md"
METRICS = "metrics.json"
ROOFLINE_PICTURE = "roofline.png"
TIMELINE_PICTURE = "timeline.png"
TRACE = "timeline.perfetto.json"
REPORT_FILES = (METRICS, TEXT, ROOFLINE_PICTURE, TIMELINE_PICTURE, TRACE)
