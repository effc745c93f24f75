"""The options that the stand-in for rocprofv3 knows."""

import argparse


def truth(text):
    if text.lower() not in ("y", "yes", "t", "true", "on", "1", "n", "no", "f", "false", "off", "0"):
        raise ValueError(text)
    return text.lower() in ("y", "yes", "t", "true", "on", "1")


def number(text):
    return int(text, 16 if "0x" in text else 10)


def parser_of(release):
    parser = argparse.ArgumentParser(prog="rocprofv3", allow_abbrev=False)
    add = parser.add_argument
    switch = {"nargs": "?", "const": True, "type": truth}  # so a switch swallows a word that follows it
    add("-v", "--version", action="store_true")
    add("-L", "--list-avail", **switch)
    add("--echo", help=argparse.SUPPRESS, **switch)
    add("-d", "--output-directory", default=".")
    add("-o", "--output-file", default="%hostname%/%pid%")
    add("-f", "--output-format", nargs="+", choices=("csv", "json", "pftrace", "otf2", "rocpd"), default=["rocpd"])
    for name in ("--kernel-trace", "--marker-trace", "--hip-runtime-trace", "--memory-copy-trace"):
        add(name, **switch)
    add("--pc-sampling-beta-enabled", **switch)
    add("--att", **switch)
    add("--pmc", nargs="*", action="append")
    add("--kernel-include-regex", default=".*")
    add("--kernel-iteration-range", nargs="+")
    add("--pc-sampling-method", choices=("stochastic", "host_trap"))
    add("--pc-sampling-unit", choices=("instructions", "cycles", "time"))
    add("--pc-sampling-interval", type=int)
    add("--att-library-path", nargs="+")
    add("--att-target-cu", type=number, default=1)
    add("--att-shader-engine-mask", type=number, default=1)
    add("--att-simd-select", type=number, default=0xF)
    add("--att-buffer-size", type=number, default=96 << 20)
    add("--att-activity", type=int)
    if release >= (7, 1):
        add("--att-consecutive-kernels", type=number)
    if release >= (7, 13):
        add("--profile-mpi-ranks")
    return parser
