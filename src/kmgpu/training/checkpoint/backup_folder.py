"""Locks a folder of backups, and finds which of its files belongs to which call of `fit`.

A backup lists the calls that its script had made before it. When the script runs again, its calls
are counted, so that each finds its own backup even if they look alike.
"""

import contextlib
import itertools
import tempfile
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import keras
from filelock import FileLock, Timeout

from kmgpu.training.checkpoint import backup_file
from kmgpu.training.checkpoint.fit_identity import FitIdentity, model_settings
from kmgpu.training.checkpoint.shard_folder import ShardFolder, delete_leftovers, sync_names

_STEM = "kmgpu-backup"
_STOCK_FILES = ("latest.weights.h5*", "training_metadata.json*")
ADVICE = "Use another backup_dir, or move the file away to train from the start."


class _Saved(NamedTuple):
    path: Path
    owner: FitIdentity
    earlier: list[FitIdentity]
    shards: ShardFolder | None = None


class _Interrupted(NamedTuple):
    model: weakref.ref
    settings: dict[str, str]  # as the fit left them: its callbacks may have changed some


@dataclass
class _FitLog:
    """What this process has done with one folder."""

    fits: list[FitIdentity] = field(default_factory=list)
    interrupted: dict[str, _Interrupted] = field(default_factory=dict)  # each fit that raised
    # For each backup, how many other fits have run since it was last interrupted or first seen.
    passed: Counter[str] = field(default_factory=Counter)
    final_state: str | None = None  # of the last fit, if that has finished and kept its backup


_logs: dict[Path, _FitLog] = defaultdict(_FitLog)


class BackupFolder:
    """Locked by one `fit` from its creation until `release`. `claim` sets `path`."""

    def __init__(self, folder: Path, model: keras.Model, fit: FitIdentity) -> None:
        self._folder, self._model, self._fit = folder.absolute(), model, fit
        self._log = _logs[folder.resolve()]
        self._earlier = list(self._log.fits)
        self._found_ids: list[str] = []
        self._has_saved = self._has_finished = False
        self._shards: ShardFolder | None = None  # of the backup at `path`
        self.path = self._folder / f"{_STEM}.npz"
        self._lock = FileLock(self.path.with_suffix(".lock"), blocking=False)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
                probe.write(b"\0")
            self._lock.acquire()
        except Timeout:
            raise ValueError(
                f"Another run is using the backup_dir {folder}. Give each run its own."
            ) from None
        except OSError as error:
            raise ValueError(f"No backup can be written to {folder}: {error}") from error

    def backups(self) -> list[Path]:
        return sorted(
            [*self._folder.glob(f"{_STEM}.npz"), *self._folder.glob(f"{_STEM}-*[0-9].npz")]
        )

    def claim(self) -> bool:
        """Chooses this fit's file. Returns whether that holds a backup to resume from."""
        found = [self._read(path) for path in self.backups()]
        self._found_ids = [saved.owner.id for saved in found]
        delete_leftovers(self._folder, [saved.shards for saved in found])
        if own := [saved for saved in found if self._is_own(saved)]:
            best = max(
                own, key=lambda s: (len(self._fit.matching_fields(s.owner)), -len(s.earlier))
            )
            self.path, self._earlier, self._shards = best.path, best.earlier, best.shards
            self._fit = replace(self._compared_with(best), id=best.owner.id)
            return True
        for saved in found:
            conflict = self._fit.conflict(saved.owner)
            if conflict and self._is_due(saved) and not self._interrupted_this_model(saved):
                raise ValueError(
                    f"The backup {saved.path} is of another model or training: {conflict}. {ADVICE}"
                )
        for saved in filter(self._is_unfinished, found):
            warnings.warn(
                f"The backup {saved.path} belongs to another call of fit, and is left for it. "
                "This call trains from its start.",
                stacklevel=2,
            )
        numbered = (self._folder / f"{_STEM}-{number}.npz" for number in itertools.count(2))
        self.path = next(p for p in itertools.chain([self.path], numbered) if not p.exists())
        return False

    def header(self) -> dict[str, Any]:
        """The part of a backup's header that says whose it is."""
        return {"fit": asdict(self._fit), "earlier_fits": list(map(asdict, self._earlier))}

    def write(self, header: dict[str, Any], arrays: Iterable[backup_file.Entry]) -> None:
        """Writes the main file. Any shards that `header` names must be on the disk."""
        self._has_saved = True
        with self._replacing_shards(ShardFolder.named_in(header, self._folder)):
            backup_file.write(self.path, header | self.header(), arrays)

    def commit(self, shards: ShardFolder) -> None:
        """Makes the backup that has been written in `shards` the one to resume from."""
        self._has_saved = True
        with self._replacing_shards(shards):
            shards.unfinished.replace(self.path)

    def finish(self, final_state: str | None) -> None:
        """Takes the model's `state_digest` if the backup is to stay, and deletes it otherwise."""
        log = self._log
        log.fits = [*self._earlier, self._fit.abridged()]
        log.interrupted.pop(self._fit.id, None)
        log.passed.update(self._found_ids)
        log.final_state = final_state
        self._has_finished = True
        if final_state is None:
            with self._replacing_shards(None):
                self.path.unlink(missing_ok=True)
            backup_file.partial_path(self.path).unlink(missing_ok=True)
            if not self.backups():
                for path in itertools.chain(*map(self._folder.glob, _STOCK_FILES)):
                    path.unlink()

    def release(self) -> None:
        if self._has_saved and not self._has_finished:
            log = self._log
            log.fits, log.final_state = [*self._earlier, self._fit.abridged()], None
            settings = dict(model_settings(self._model))
            log.interrupted[self._fit.id] = _Interrupted(weakref.ref(self._model), settings)
            log.passed.update(self._found_ids)
            for fit_id in log.interrupted:  # a process that catches the error may start again
                log.passed[fit_id] = 0
        with contextlib.suppress(OSError):  # Windows deletes no open file
            Path(self._lock.lock_file).unlink()
        self._lock.release()
        if self._has_finished:
            with contextlib.suppress(OSError):  # it holds backups, or the user's files
                self._folder.rmdir()

    @contextlib.contextmanager
    def _replacing_shards(self, new: ShardFolder | None) -> Iterator[None]:
        """Wraps a change of the main file, and then deletes the shards that it no longer names."""
        old = self._shards if self._shards != new else None
        if old:
            old.mark_as_replaced()
        yield
        self._shards = new
        if old or new:
            sync_names(self._folder)
        if old:
            old.delete()

    def _read(self, path: Path) -> _Saved:
        header = backup_file.read_header(path)
        if header["format_version"] > 1:
            earlier = [FitIdentity(**fit) for fit in header["earlier_fits"]]
            shards = ShardFolder.named_in(header, self._folder)
            return _Saved(path, FitIdentity(**header["fit"]), earlier, shards)
        # Version 1 tells only where its fit began. An earlier stage of the script began before.
        first_epoch = header["position"]["order"]["first_epoch"]
        owner = replace(self._fit, id=f"version 1, {path.stat().st_mtime_ns}")
        if first_epoch > owner.initial_epoch:
            owner = replace(owner, initial_epoch=first_epoch, epochs=-1)
        return _Saved(path, owner, [])

    def _is_own(self, saved: _Saved) -> bool:
        fit, owner, log = self._compared_with(saved), saved.owner, self._log
        matching = fit.matching_fields(owner)
        if "model" not in matching or matching.isdisjoint({"initial_epoch", "epochs"}):
            return False
        if not self._is_unfinished(saved):  # a finished fit can be asked to train on
            is_last = owner.id == log.fits[-1].id and log.final_state is not None
            is_new_model = fit.optimizer_context == owner.optimizer_context
            goes_on = fit.state == log.final_state or (is_new_model and fit.epochs > owner.epochs)
            return is_last and goes_on and matching >= {"initial_epoch", "data"}
        if self._is_due(saved) or self._interrupted_this_model(saved):
            return True
        if owner.id in log.interrupted and fit.equals(owner):
            return True
        # The script may skip the stages that it has finished.
        before, abridged = saved.earlier[log.passed[owner.id] :], fit.abridged()
        return bool(before) and all(abridged.matching_fields(other) < matching for other in before)

    def _is_unfinished(self, saved: _Saved) -> bool:
        """Whether the backup's fit has not ended, as far as this process knows."""
        log = self._log
        return saved.owner.id in log.interrupted or saved.owner.id not in {f.id for f in log.fits}

    def _is_due(self, saved: _Saved) -> bool:
        """Whether the script has reached the call of `fit` that made the backup."""
        passed = self._log.passed[saved.owner.id]
        if saved.owner.id in self._log.interrupted:
            return len(saved.earlier) == passed
        return self._is_unfinished(saved) and len(saved.earlier) <= passed

    def _interrupted_this_model(self, saved: _Saved) -> bool:
        interrupted = self._log.interrupted.get(saved.owner.id)
        return interrupted is not None and interrupted.model() is self._model

    def _compared_with(self, saved: _Saved) -> FitIdentity:
        """This fit, without what the saved one's callbacks have changed in the same model."""
        is_as_left = (
            self._interrupted_this_model(saved)
            and self._log.interrupted[saved.owner.id].settings == self._fit.model
        )
        return replace(self._fit, model=saved.owner.model) if is_as_left else self._fit
