"""The shell scripts through which stand-ins are found on PATH."""

import shlex
import sys


def python(*words):
    """The shell's line that passes its arguments on to a stand-in."""
    return f'exec {shlex.join([sys.executable, "-S", *map(str, words)])} "$@"'


def answering(answers, otherwise):
    """The shell's lines that print the answer to each of these command lines.

    Every capture asks several questions, such as --version, and Python takes fifty times as long to start.
    """
    cases = [f"{shlex.quote(words)}) printf '%s\\n' {shlex.quote(text)} ;;" for words, text in answers.items()]
    return "\n".join(['case "$*" in', *cases, f"*) {otherwise} ;;", "esac"])


def write_script(path, *lines):
    path.write_text("\n".join(["#!/bin/sh", *lines, ""]))
    path.chmod(0o755)
