"""Seeded random damage to checkpoints and SavedModels gives a result or a `FastInferError`."""

import json
from contextlib import ExitStack

import numpy as np
import pytest
from formats.saved_models.support import fuzz, network_of
from formats.saved_models.test_saved_folders import save_module, save_session
from google.protobuf import json_format

from fastinfer.errors import ModelFileError
from fastinfer.formats.tensorflow import checkpoint, keras_objects, messages, sorted_table
from fastinfer.formats.tensorflow.layer_objects import checkpoint_weights, layer_weights, locate_layers
from fastinfer.formats.tensorflow.paths import find_checkpoint
from fastinfer.formats.tensorflow.program import Variable
from fastinfer.formats.tensorflow.saved_folder import SavedFolder

tf = pytest.importorskip("tensorflow")


class AnyChecksum:
    def __eq__(self, other):
        return True


def test_checkpoints(keras2, tmp_path, monkeypatch):
    model = keras2.Sequential([keras2.Input((2, 1)), keras2.layers.TimeDistributed(keras2.layers.Dense(1))])
    tf.train.Checkpoint(model=model, text=tf.Variable(["a", "bc"])).save(tmp_path / "c")
    config, files = (
        json.loads(model.to_json()),
        {path: path.read_bytes() for path in sorted(tmp_path.iterdir())},
    )
    for module in (checkpoint, sorted_table):  # so that the damage gets past them
        monkeypatch.setattr(module, "checksum", lambda *_: AnyChecksum())

    def target(choices):
        victim = choices.of(list(files))
        for path, data in files.items():
            path.write_bytes(choices.damaged_bytes(data) if path == victim else data)
        with ExitStack() as closer:
            found = checkpoint.Checkpoint(tmp_path, find_checkpoint(tmp_path).name, closer)
            checkpoint_weights(found, network_of(config)[0])
            for name in found.names():
                found.array(name).read()

    fuzz(target, 300)


def save_keras(folder):
    keras = pytest.importorskip("tf_keras")
    lookup = keras.layers.StringLookup()
    lookup.set_vocabulary(np.array(["a", "b"]))
    keras.Sequential([keras.Input((1,), dtype="string"), lookup, keras.layers.Embedding(3, 2)]).save(folder)


def damage_field(choices, messages_inside):
    """Changes one field of one message, which leaves the file well-formed."""
    message = choices.of(messages_inside)
    if not (fields := message.DESCRIPTOR.fields):
        return
    field = choices.of(list(fields))
    donor = choices.of([x for x in messages_inside if x.DESCRIPTOR is message.DESCRIPTOR])
    value = json_format.MessageToDict(donor).get(field.json_name)
    if choices.below(2):
        value = choices.of(
            [0, 1, -1, 7, 20, 99, 1 << 40, "", "a:b:c", "^", "x:1", [], [""], [-1], [1 << 30], {}]
        )
    message.ClearField(field.name)
    try:
        json_format.ParseDict({field.json_name: value}, message)
    except (json_format.Error, TypeError, AttributeError):
        message.ClearField(field.name)


def walk(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type and field.message_type.GetOptions().map_entry:
            items = [value[key] for key in sorted(value) if not key.startswith("_")]
        else:
            items = value if field.is_repeated else [value]
        for item in items:
            if hasattr(item, "ListFields"):
                yield from walk(item)


def read_all(folder):
    with ExitStack() as closer:
        saved = SavedFolder(folder, closer)
        programs = [saved.signature(name) for name in saved.signatures]
        programs += [program for owner in saved.objects for program in saved.traces(owner)]
        for capture in (capture for program in programs for capture in program.captures):
            if isinstance(capture, Variable):
                capture.array.read()
        if model := keras_objects.read_keras_model(saved):
            if model.config is None:
                raise ModelFileError("The config is gone.")
            network, _ = network_of(model.config, model.version)
            objects = locate_layers(network, model.root, saved.label)
            layer_weights(saved.checkpoint, network, objects)
            keras_objects.vocabularies(saved, objects)
            keras_objects.weights_in_order(saved, model.root)


@pytest.mark.parametrize("save", [save_module, save_session, save_keras])
def test_saved_models(tmp_path, save):
    save(folder := tmp_path / "model")
    files = {path: path.read_bytes() for path in sorted([*folder.glob("*.pb"), *folder.glob("assets/*")])}

    def target(choices):
        victim = choices.of(list(files)) if choices.below(3) == 0 else None
        for path, data in files.items():
            path.write_bytes(choices.damaged_bytes(data) if path == victim else data)
        if victim is None:
            message = messages.parse("SavedModel", files[folder / "saved_model.pb"], "")
            inside = list(walk(message))
            for _ in range(6):
                damage_field(choices, inside)
            (folder / "saved_model.pb").write_bytes(message.SerializeToString())
        read_all(folder)

    fuzz(target, 40)
