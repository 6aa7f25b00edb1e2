"""Keeps the versions that are served in step with the folders.

One thread does all the loading. It publishes an immutable `ModelVersions` for each model, so requests
take no lock, and those under way keep the version that they started with.
"""

from __future__ import annotations

import gc
import math
import queue
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from pathlib import Path

from fastinfer.errors import FastInferError, InputError
from fastinfer.loading.messages import for_a_command
from fastinfer.serve import config_files
from fastinfer.serve.folders import Stamp, find_versions, stamp_of
from fastinfer.serve.loader import load_version
from fastinfer.serve.settings import Loading, ModelSource, Settings
from fastinfer.serve.status import Code, Refusal, log
from fastinfer.serve.tracer import Tracer
from fastinfer.serve.version import Version

_RETRY_SECONDS = 60  # for a version that failed and has not changed since
_ENDED_SHOWN = 10


class State(IntEnum):
    LOADING = 20
    AVAILABLE = 30
    END = 50


@dataclass(frozen=True)
class Status:
    state: State
    error: str = ""


@dataclass(frozen=True)
class ModelVersions:
    versions: dict[int, Version] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    others: dict[int, Status] = field(default_factory=dict)  # of the versions that are not served
    for_labels: frozenset[int] = frozenset()  # versions that are kept only until a label can move on

    @cached_property
    def latest(self) -> Version | None:
        numbers = self.versions.keys() - self.for_labels
        return self.versions[max(numbers)] if numbers else None


@dataclass
class _Folder:
    """The polling state of one version's folder."""

    seen: Stamp
    tried: tuple[Stamp, Loading] | None = None
    retry_at: float = math.inf


class Repository:
    def __init__(self, settings: Settings, tracer: Tracer | None = None) -> None:
        self._settings, self._sources, self._tracer = settings, settings.models, tracer
        self._folders: dict[tuple[str, Path], _Folder] = {}
        self._warnings: dict[object, str] = {}
        self._reloads = queue.SimpleQueue[tuple[ModelSource, ...]]()
        self._has_unloaded = False
        self.models: dict[str, ModelVersions] = {}
        self.is_ready = False  # it stays true, so that one new model cannot take the others out of service

    # For requests

    def find(self, name: str, version: int | None = None, label: str | None = None) -> Version:
        model = self.models.get(name)
        if model is not None:
            version = version if label is None else self._labelled(model, label)
            if found := model.latest if version is None else model.versions.get(version):
                return found
        wanted = f"Latest({name})" if version is None else f"Specific({name}, {version})"
        others = model.others if model else {}
        has_failed = any(status.error for number, status in others.items() if version in (None, number))
        hint = ". It did not load, and the model's status says why" if has_failed else ""
        raise Refusal(Code.NOT_FOUND, f"Servable not found for request: {wanted}{hint}")

    def numbers_of(self, name: str) -> list[int]:
        """The versions that are served."""
        if (model := self.models.get(name)) is None:
            raise Refusal(Code.NOT_FOUND, f"Could not find any versions of model {name}")
        return sorted(model.versions)

    def has_ready(self, name: str, version: int | None) -> bool:
        numbers = self.numbers_of(name)
        return bool(numbers) and version in (None, *numbers)

    def statuses(self, name: str, version: int | None, label: str | None) -> dict[int, Status]:
        model = self.models.get(name, ModelVersions())
        errors = {number: status.error for number, status in model.others.items()}  # of a replaced file
        known = model.others | {n: Status(State.AVAILABLE, errors.get(n, "")) for n in model.versions}
        if not known:
            raise Refusal(Code.NOT_FOUND, f"Could not find any versions of model {name}")
        version = version if label is None else self._labelled(model, label)
        if version is not None and version not in known:
            raise Refusal(Code.NOT_FOUND, f"Could not find version {version} of model {name}")
        return {number: known[number] for number in sorted(known, reverse=True) if version in (None, number)}

    @staticmethod
    def _labelled(model: ModelVersions, label: str) -> int:
        if label not in model.labels:
            raise InputError(f"Unrecognized servable version label: {label}")
        return model.labels[label]

    def reload(self, sources: tuple[ModelSource, ...]) -> None:
        """Has the loading thread take these models, look at their folders, and retry what has failed."""
        self._reloads.put(sources)

    # For the loading thread

    def start(self) -> None:
        if self._settings.config_poll_seconds:  # this worker may replace one that had read a newer file
            self._read_config()
        self.refresh()

    def watch(self) -> None:
        """Polls the folders and the config file for as long as the process lives."""
        folder_period, config_period = self._settings.poll_seconds, self._settings.config_poll_seconds
        config_due, folders_due = (time.monotonic() + (x or math.inf) for x in (config_period, folder_period))
        while True:
            with suppress(queue.Empty):
                self._sources = self._reloads.get(
                    timeout=min(x or 3600 for x in (folder_period, config_period))
                )
                for folder in self._folders.values():
                    folder.retry_at = 0 if folder.retry_at < math.inf else math.inf
                self.refresh()
            sources = self._sources
            if time.monotonic() >= config_due:
                config_due = time.monotonic() + config_period
                self._read_config()
            if time.monotonic() >= folders_due or sources != self._sources:
                folders_due = time.monotonic() + (folder_period or math.inf)
                self.refresh(debounce=bool(folder_period))

    def _read_config(self) -> None:
        if file := self._settings.config_file:
            try:
                self._sources = config_files.read_models(file, self._settings.loading)
            except (FastInferError, OSError) as error:
                self._warn_once(file, f"The models stay as they are: {error}")

    def refresh(self, debounce: bool = False) -> None:
        """Loads and unloads versions. With `debounce`, only files unchanged since the last poll load."""
        if self._has_unloaded:  # the traceback of a failed request may still hold such a version
            self._has_unloaded = False
            gc.collect()
        self.models = {x.name: self.models.get(x.name, ModelVersions()) for x in self._sources}
        present = set()
        for source in self._sources:
            try:
                found = find_versions(source.path)
            except OSError as error:
                self._warn_once(source.name, f"Cannot look for versions of {source.name!r}: {error}")
                present |= {key for key in self._folders if key[0] == source.name}
                continue
            found = {n: path for n, path in found.items() if source.specific is None or n in source.specific}
            if not found:
                self._warn_once(
                    source.name, f"{source.path} has no folder of a version of {source.name!r} yet"
                )
            present |= {(source.name, path) for path in found.values()}
            self._refresh_model(source, found, debounce)
        self._folders = {key: folder for key, folder in self._folders.items() if key in present}
        self.is_ready |= all(model.versions for model in self.models.values())

    def _refresh_model(self, source: ModelSource, found: dict[int, Path], debounce: bool) -> None:
        kept: list[int] = []
        is_settling = False
        for number in sorted(found, reverse=True):  # past those that fail, on to older ones
            if len(kept) == source.newest:
                break
            stamp = stamp_of(found[number], source.loading.weights)
            is_served = number in self.models[source.name].versions
            is_new = (source.name, found[number]) not in self._folders
            folder = self._folders.setdefault((source.name, found[number]), _Folder(stamp))
            has_changed, folder.seen = is_new or stamp != folder.seen, stamp
            if debounce and has_changed:
                is_settling = True
            elif (stamp, source.loading) != folder.tried or time.monotonic() >= folder.retry_at:
                is_served |= self._load(source, number, found[number], folder)
            kept += [number] * is_served
        self._keep_only(source, kept if kept and not is_settling else None, found)

    def _load(self, source: ModelSource, number: int, path: Path, folder: _Folder) -> bool:
        name = source.name
        self._set_status(name, number, Status(State.LOADING))
        folder.tried, folder.retry_at = (folder.seen, source.loading), time.monotonic() + _RETRY_SECONDS
        try:
            version = load_version(source, number, path, folder.seen, self._settings, self._tracer)
            if stamp_of(path, source.loading.weights) != folder.seen:
                raise InputError("its files changed while they were read")
        except Exception as error:  # whatever it is, the other versions must go on
            why = for_a_command(error)
            log.error(
                "Version %d of %r, in %s, did not load and will be retried: %s", number, name, path, why
            )
            self._set_status(name, number, Status(State.END, why))
            return False
        folder.retry_at = math.inf
        self._set_status(name, number, Status(State.END))  # for when it is no longer served
        model = self.models[name]
        self.models[name] = replace(model, versions=model.versions | {number: version})
        log.info("Serving version %d of %r", number, name)
        return True

    def _keep_only(self, source: ModelSource, kept: list[int] | None, found: dict[int, Path]) -> None:
        """Unloads the versions not in `kept`. None keeps all, so that a model always has a version."""
        model = self.models[source.name]
        labels = {  # one moves only to a version that is served
            label: number if number in model.versions else model.labels.get(label, number)
            for label, number in source.labels.items()
        }
        waiting = [number for label, number in labels.items() if number != source.labels[label]]
        versions = {n: x for n, x in model.versions.items() if kept is None or n in (*kept, *waiting)}
        for_labels = model.for_labels if kept is None else frozenset(waiting) - {*kept}
        for number in model.versions.keys() - versions.keys():
            log.info("No longer serving version %d of %r", number, source.name)
            self._has_unloaded = True
            if self._tracer:
                self._tracer.discard(source.name, number)
            if number in found:  # so that it loads again, should the newer ones go
                self._folders.pop((source.name, found[number]), None)
        self.models[source.name] = replace(model, versions=versions, labels=labels, for_labels=for_labels)

    def _set_status(self, name: str, number: int, status: Status) -> None:
        model = self.models[name]
        earlier = [item for item in model.others.items() if item[0] != number][-_ENDED_SHOWN:]
        self.models[name] = replace(model, others=dict([*earlier, (number, status)]))

    def _warn_once(self, subject: object, message: str) -> None:
        if self._warnings.get(subject) != message:
            self._warnings[subject] = message
            log.warning("%s", message)
