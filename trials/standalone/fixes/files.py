"""Keeps a run's steps from changing the user's files: its weights are not those that the user asked for."""

from __future__ import annotations

import builtins
import io
import os
import shutil
import stat
from functools import partial, reduce
from types import MethodType
from typing import Any

from stallwise.trials.standalone.fixes.patching import after_import, around
from stallwise.trials.standalone.load import Call

# By module. A checkpoint that was left behind would be resumed from, by our later runs and by the user's.
_SAVE_CHECKPOINTS = {
    "safetensors.torch": ("save_file",),
    "transformers.trainer": ("Trainer._save_checkpoint", "Trainer.save_model"),
    "transformers.modeling_utils": ("PreTrainedModel.save_pretrained",),
    "peft.peft_model": ("PeftModel.save_pretrained",),
    "accelerate.accelerator": ("Accelerator.save_state",),
    "lightning.pytorch.trainer.trainer": ("Trainer.save_checkpoint",),
    "pytorch_lightning.trainer.trainer": ("Trainer.save_checkpoint",),
    "torch.distributed.checkpoint": ("save",),
}
_OPEN = ((builtins, "open"), (io, "open"))
_REMOVE = ((os, "remove"), (os, "unlink"), (shutil, "rmtree"))
_RENAME = ((os, "rename"), (os, "replace"))


class FileGuard:
    """Once `active`, no checkpoint is saved, and files from before the call stay as they are."""

    def __init__(self, began: float, scratch: str) -> None:
        self.active = False
        self._began, self._scratch = began, scratch

    def install(self) -> None:
        """At the start, since a program may import these functions by name."""
        for module, names in _SAVE_CHECKPOINTS.items():
            after_import(module, partial(self._skip_in, names))
        after_import("torch", lambda torch: around(torch, "save", self._save))
        for guarded, places in ((self._open, _OPEN), (self._remove, _REMOVE), (self._rename, _RENAME)):
            for owner, name in places:
                # A bound method, which like a built-in function does not bind again when a class keeps it.
                setattr(owner, name, MethodType(guarded, getattr(owner, name)))

    def _is_users(self, path: Any) -> bool:
        if not self.active or not isinstance(path, (str, bytes, os.PathLike)):
            return False
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return False
        return (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)) and status.st_mtime < self._began

    def _skip_in(self, names: tuple[str, ...], module: Any) -> None:
        for path in names:
            *owners, name = path.split(".")
            if hasattr(owner := reduce(getattr, owners, module), name):
                around(owner, name, self._skip)

    def _skip(self, original: Call, *arguments: Any, **named: Any) -> Any:
        return None if self.active else original(*arguments, **named)

    def _save(self, original: Call, obj: Any, f: Any, *arguments: Any, **named: Any) -> Any:
        return None if self.active and isinstance(f, (str, os.PathLike)) else original(obj, f, *arguments, **named)

    def _open(self, original: Call, file: Any, mode: str = "r", *arguments: Any, **named: Any) -> Any:
        if ("w" in mode or "a" in mode) and self._is_users(file):
            file = os.path.join(self._scratch, f"written-{os.getpid()}")
        return original(file, mode, *arguments, **named)

    def _remove(self, original: Call, path: Any, *arguments: Any, **named: Any) -> Any:
        return None if named.get("dir_fd") is None and self._is_users(path) else original(path, *arguments, **named)

    def _rename(self, original: Call, src: Any, dst: Any, **named: Any) -> Any:
        if self._is_users(src):
            return None
        return os.remove(src) if self._is_users(dst) and os.path.isfile(src) else original(src, dst, **named)
