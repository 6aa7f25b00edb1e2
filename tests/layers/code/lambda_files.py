"""Files of Lambda layers, written without Keras."""

import base64
import json
import marshal

import h5py
import numpy as np


def model_of(folder, functions, version="2.15.0", shape=(4,), outputs_each=1):
    """A file with one Lambda layer for each function, all on one input."""
    given = {"name": "x", "batch_input_shape": [None, *shape]}
    layers = [{"class_name": "InputLayer", "config": given, "inbound_nodes": []}]
    layers += [
        {"class_name": "Lambda", "config": {"name": name, "function": code}, "inbound_nodes": [[["x", 0, 0]]]}
        for name, code in functions.items()
    ]
    config = {
        "layers": layers,
        "input_layers": [["x", 0, 0]],
        "output_layers": [[name, 0, i] for name in functions for i in range(outputs_each)],
    }
    with h5py.File(folder / "model.h5", "w") as file:
        file.attrs.update(
            keras_version=version,
            backend="tensorflow",
            model_config=json.dumps({"class_name": "Model", "config": config}),
        )
        file.create_group("model_weights").attrs["layer_names"] = np.array([], "S1")
    return folder / "model.h5"


def dumped(source, file_name="/model.py"):
    function = eval(compile(source, file_name, "eval"))
    return [base64.b64encode(marshal.dumps(function.__code__)).decode(), function.__defaults__, None]
