"""NVIDIA's readers and collector."""

from stallwise.backends.interfaces import Collector, Reader
from stallwise.backends.nvidia import files, nsys
from stallwise.backends.nvidia.binary import launch_file
from stallwise.backends.nvidia.binary import reader as binary
from stallwise.backends.nvidia.capture.collect import profile_launch, survey
from stallwise.backends.nvidia.capture.detect import detect, list_gpus
from stallwise.backends.nvidia.capture.kept_launch import keep_launch
from stallwise.backends.nvidia.cupti import records
from stallwise.backends.nvidia.cupti.collect import injection
from stallwise.backends.nvidia.cupti.files import FACTS_SUFFIX
from stallwise.backends.nvidia.nsys import summary

REPORTS = Reader(files.read_report_file, companions=files.companions)
LAUNCH_FILES = Reader(binary.read, binary.companions, launch_file.looks_like_one)
TIMELINES = Reader(records.read, records.companions, recognises=lambda path: path.suffix == FACTS_SUFFIX)
NSIGHT_SYSTEMS = Reader(nsys.read, nsys.companions, nsys.looks_like_capture)
NSYS_SUMMARIES = Reader(summary.read, recognises=summary.is_named_as_summary)
EXPORTS_AND_FOLDERS = Reader(files.read, recognises=files.looks_like_capture)
NCU = Collector(
    vendor="nvidia",
    options=("cache_control", "replay_mode", "full_set"),
    detect=lambda host, command: detect(host),
    survey=survey,
    profile_launch=profile_launch,
    injection=injection,
    list_gpus=list_gpus,
    keep_launch=keep_launch,
)
