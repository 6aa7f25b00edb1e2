"""Model files written without Keras, and a stand-in for the stage that says which weights layers need.

Every size is 3, so that a weight bound to the wrong layer cannot be caught out by its shape.
"""

import io
import json
import zipfile

import h5py
import numpy as np

from fastinfer.formats import Needs, WeightSpec, open_model

STATISTICS = ("moving_mean", "moving_variance")


def specs_of(layer):
    match layer.class_name:
        case "Dense":
            return [WeightSpec("kernel", (3, 3)), WeightSpec("bias", (3,))]
        case "BatchNormalization":
            return [WeightSpec(name, (3,), name not in STATISTICS) for name in ("gamma", "beta", *STATISTICS)]
        case "PReLU":
            return [WeightSpec("alpha", (3,))]
        case "SpectralNormalization":
            return [WeightSpec("vector_u", (1, 3), trainable=False)]
        case "LSTM" | "LSTMCell":
            shapes = {"kernel": (3, 12), "recurrent_kernel": (3, 12), "bias": (12,)}
            folder = "cell" if layer.class_name == "LSTM" else ""
            return [WeightSpec(name, shape, folder=folder) for name, shape in shapes.items()]
        case "MultiHeadAttention":
            return [
                WeightSpec(name, shape, folder=f"{part}_dense")
                for part in ("query", "key", "value", "output")
                for name, shape in (("kernel", (3, 3, 3)), ("bias", (3,) if part == "output" else (3, 3)))
            ]
    return []


def needs_of(saved):
    return {layer: Needs(specs) for layer in saved.network.walk() if (specs := specs_of(layer))}


def weights_of(source, weights=None):
    with open_model(source, weights) as saved:
        return list(saved.read_weights(needs_of(saved)).values())


def assert_same_weights(got, want):
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def arrays(*shapes, start=0):
    return [np.full(shape, start + i, "float32") for i, shape in enumerate(shapes)]


KERNEL, BIAS = arrays((3, 3), (3,), start=1)


def entry(class_name, name, *reads, **config):
    """A layer as Keras 2 writes it, called once on the first result of each of the layers `reads`."""
    nodes = [[[read, 0, 0, {}] for read in reads]] if reads else []
    config = {"name": name, "trainable": True, **config}
    return {"class_name": class_name, "name": name, "config": config, "inbound_nodes": nodes}


def input_entry(name="x"):
    return entry("InputLayer", name, batch_input_shape=[None, 3], dtype="float32")


def sequential(*layers, name="model"):
    return {"class_name": "Sequential", "config": {"name": name, "layers": list(layers)}}


def functional(*layers, name="model", outputs=None):
    inputs = [[layer["name"], 0, 0] for layer in layers if layer["class_name"] == "InputLayer"]
    outputs = outputs or [[layers[-1]["name"], 0, 0]]
    config = {"name": name, "layers": list(layers), "input_layers": inputs, "output_layers": outputs}
    return {"class_name": "Functional", "name": name, "config": config}


ONE_DENSE = sequential(input_entry(), entry("Dense", "dense", units=3))
DENSE_GROUPS = {"dense": {"dense/kernel:0": KERNEL, "dense/bias:0": BIAS}}
DENSE_PATHS = {"layers/dense/vars/0": KERNEL, "layers/dense/vars/1": BIAS}


def legacy_h5(config=ONE_DENSE, groups=DENSE_GROUPS, version="2.13.1", edit=None):
    """A whole model, or with no config a weights-only file. `edit` may then tamper with it."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        if version:
            file.attrs["keras_version"] = version
        top = file
        if config is not None:
            file.attrs["model_config"] = json.dumps(config)
            top = file.create_group("model_weights")
        top.attrs["layer_names"] = np.array(list(groups), "S")
        for name, weights in groups.items():
            group = top.create_group(name)
            group.attrs["weight_names"] = np.array(list(weights), "S")
            group.update(weights)
        if edit:
            edit(file)
    return buffer.getvalue()


def weights_h5(paths=DENSE_PATHS, edit=None):
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.create_group("vars")
        file.update(paths)
        if edit:
            edit(file)
    return buffer.getvalue()


def members(config=ONE_DENSE, weights=None, version="3.16.0"):
    return {
        "metadata.json": json.dumps({"keras_version": version}).encode(),
        "config.json": json.dumps(config).encode(),
        "model.weights.h5": weights_h5() if weights is None else weights,
    }


def zipped(files, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def unpacked(files, folder):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def network_of(config, version="2.13.1"):
    with open_model(legacy_h5(config, {}, version)) as saved:
        return saved.network
