"""The targets for SavedModels, checkpoints and TensorFlow.js. Each goes as far as a model's plan."""

import json
import tempfile
import zipfile
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from unittest import mock

from google.protobuf import json_format

import fastinfer
from fastinfer.compiler import Build
from fastinfer.formats.tensorflow import messages

_ODD_FIELDS = [0, 1, -1, 2, 7, 20, 99, 1 << 40, "", "a:b:c", "^", "x:1", [], [""], [-1], [0], [1 << 30], {}]
_SIGNATURES = {"module": ["numbers", "ids"], "session": [None, "inner"], "keras_2": [None, "serving_default"]}


class _Planned(Exception):
    """Compiling takes ten times as long as all that comes before."""


@cache
def _files(model):
    with zipfile.ZipFile(Path(__file__).parent / "folders.zip") as archive:
        names = sorted(x for x in archive.namelist() if x.startswith(f"{model}/") and not x.endswith("/"))
        return {name.partition("/")[2]: archive.read(name) for name in names}


@contextmanager
def _folder_of(files):
    with tempfile.TemporaryDirectory() as name:
        for path, data in files.items():
            Path(name, path).parent.mkdir(exist_ok=True)
            Path(name, path).write_bytes(data)
        with mock.patch.object(Build, "engine", side_effect=_Planned), suppress(_Planned):
            yield Path(name)


def _with_damaged_bytes(choices, files):
    victim = choices.of(list(files))
    return files | {victim: choices.damaged_bytes(files[victim])}


def _messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type and field.message_type.GetOptions().map_entry:
            items = [value[key] for key in sorted(value) if not key.startswith("_")]
        else:
            items = value if field.is_repeated else [value]
        for item in items:
            if hasattr(item, "ListFields"):
                yield from _messages_in(item)


def _with_damaged_fields(choices, kind, data):
    """The protocol buffer stays well-formed."""
    whole = messages.parse(kind, data, "")
    inside = [x for x in _messages_in(whole) if x.DESCRIPTOR.fields]
    for _ in range(1 + choices.below(5)):
        message = choices.of(inside)
        field = choices.of(list(message.DESCRIPTOR.fields))
        donor = choices.of([x for x in inside if x.DESCRIPTOR is message.DESCRIPTOR])
        is_odd = choices.below(2)
        value = choices.of(_ODD_FIELDS) if is_odd else json_format.MessageToDict(donor).get(field.json_name)
        message.ClearField(field.name)
        try:
            json_format.ParseDict({field.json_name: value}, message)
        except (json_format.Error, TypeError, AttributeError):
            message.ClearField(field.name)
    return whole.SerializeToString(deterministic=True)


def saved_models(choices):
    model = choices.of([*_SIGNATURES, "keras_3"])
    files, signature = dict(_files(f"saved_{model}")), choices.of(_SIGNATURES.get(model, [None]))
    if (how := choices.below(8)) == 0:
        files = _with_damaged_bytes(choices, files)
    elif how < 4 and "keras_metadata.pb" in files:
        metadata = messages.parse("KerasMetadata", files["keras_metadata.pb"], "")
        node = choices.of(metadata.nodes)
        node.metadata = json.dumps(choices.damaged_json(json.loads(node.metadata)))
        files["keras_metadata.pb"] = metadata.SerializeToString()
    else:
        files["saved_model.pb"] = _with_damaged_fields(choices, "SavedModel", files["saved_model.pb"])
    with _folder_of(files) as folder:
        fastinfer.load(folder, signature=signature)


def checkpoints(choices):
    """All checksums match, so that the damage gets past them."""
    files = dict(_files("checkpoint"))
    architecture = files.pop("architecture")
    with (
        _folder_of(_with_damaged_bytes(choices, files)) as folder,
        mock.patch("fastinfer.formats.tensorflow.checkpoint.checksum", return_value=mock.ANY),
        mock.patch("fastinfer.formats.tensorflow.sorted_table.checksum", return_value=mock.ANY),
    ):
        fastinfer.load(architecture, weights=folder)


def tfjs(choices):
    files = _files(choices.of(["tfjs_layers", "tfjs_graph"]))
    document = choices.damaged_json(json.loads(files["model.json"]))
    with _folder_of(files | {"model.json": json.dumps(document).encode()}) as folder:
        fastinfer.load(folder)
