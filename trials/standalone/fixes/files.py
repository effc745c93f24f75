"""Keeps a run's steps from changing the user's files: its weights are not those that the user asked for."""

from __future__ import annotations

import builtins
import io
import os
import shutil
import stat
import zlib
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
_MOVE = ((os, "rename"), (os, "replace"), (shutil, "copyfile"), (shutil, "copy"), (shutil, "copy2"))
_RENAMES = (os.rename, os.replace)
_PATH = (str, bytes, os.PathLike)


def _key(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


class FileGuard:
    """Once `active`, checkpoints and changes to files from before the call go to a scratch folder, or nowhere."""

    def __init__(self, began: float, scratch: str) -> None:
        self.active = False
        self._began, self._scratch = began, scratch
        self._stand_ins: dict[str, str] = {}  # by the path that the program takes them for

    def install(self) -> None:
        """At the start, since a program may import these functions by name."""
        for module, names in _SAVE_CHECKPOINTS.items():
            after_import(module, partial(self._skip_in, names))
        after_import("torch", lambda torch: around(torch, "save", self._save))
        for guarded, places in ((self._open, _OPEN), (self._remove, _REMOVE), (self._move, _MOVE)):
            for owner, name in places:
                # A bound method, which like a built-in function does not bind again when a class keeps it.
                setattr(owner, name, MethodType(guarded, getattr(owner, name)))

    def _is_users(self, path: Any) -> bool:
        if not self.active or not isinstance(path, _PATH):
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

    def _stand_in(self, path: Any) -> str:
        name = os.path.join(self._scratch, f"written-{os.getpid()}-{zlib.crc32(os.fsencode(_key(path)))}")
        return self._stand_ins.setdefault(_key(path), name)

    def _is_set_aside(self, path: Any) -> bool:
        return bool(self._stand_ins) and isinstance(path, _PATH) and _key(path) in self._stand_ins

    def _save(self, original: Call, obj: Any, f: Any, *arguments: Any, **named: Any) -> Any:
        return original(obj, self._stand_in(f) if self.active and isinstance(f, _PATH) else f, *arguments, **named)

    def _open(self, original: Call, file: Any, mode: str = "r", *arguments: Any, **named: Any) -> Any:
        if self._is_set_aside(file) or (("w" in mode or "a" in mode) and self._is_users(file)):
            file = self._stand_in(file)
        return original(file, mode, *arguments, **named)

    def _remove(self, original: Call, path: Any, *arguments: Any, **named: Any) -> Any:
        is_kept = named.get("dir_fd") is None and (self._is_users(path) or self._is_set_aside(path))
        return None if is_kept else original(path, *arguments, **named)

    def _move(self, original: Call, src: Any, dst: Any, *arguments: Any, **named: Any) -> Any:
        """Of a copy too."""
        if self._is_set_aside(src):
            self._stand_ins[_key(dst)] = self._stand_in(src)
        elif not (original in _RENAMES and self._is_users(src)):
            is_overwritten = self._is_users(dst) and os.path.isfile(dst)
            return original(src, self._stand_in(dst) if is_overwritten else dst, *arguments, **named)
        return dst
