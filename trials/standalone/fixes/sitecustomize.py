"""Python imports this at the start of each of a run's processes, because its folder is first on PYTHONPATH."""

import importlib
import json
import os
import sys

JOB_VARIABLE, FORKS_VARIABLE = "STALLWISE_FIXES_JOB", "STALLWISE_FIXES_FORKS"


def _import_the_users_own() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def main() -> None:
    from stallwise.trials.standalone.fixes.forks import serve_forks
    from stallwise.trials.standalone.fixes.start import start

    sys.path.remove(os.path.dirname(__file__))
    try:
        _import_the_users_own()
    finally:
        forks = os.environ.pop(FORKS_VARIABLE, None)
        if forks:
            serve_forks(*json.loads(forks))
        if JOB_VARIABLE in os.environ:
            start(os.environ[JOB_VARIABLE])


if __name__ == "sitecustomize" and sys.version_info >= (3, 9):
    main()
