"""The project's own readers, each fed with something that a string of bytes decides.

Any exception but a `FastInferError` is a finding.
"""

import asyncio
import base64
import copy
import gzip
import io
import json
import struct
import tempfile
import zipfile
from collections import ChainMap
from functools import cache
from pathlib import Path

import h5py
import numpy as np
from folder_targets import checkpoints, saved_models, tfjs

import fastinfer
from fastinfer.compiler import Build
from fastinfer.formats import limits, open_model
from fastinfer.lowering.feeds import Port
from fastinfer.lowering.lower import lower
from fastinfer.runtime.options import Options
from fastinfer.util.nest import flatten

TESTS = Path(__file__).parents[1]
ODDITIES = [
    *(None, True, False, 0, 1, -1, 2, 3, 7, 1000, 10**6, 1 << 31, 1 << 70, 0.5, -0.0, 1e300, float("nan")),
    *(
        "",
        "\ud800",
        "same",
        "causal",
        "channels_first",
        "int8",
        "float64",
        "string",
        "InputLayer",
        "Sequential",
    ),
    *([], {}, [[]], [None], [0, 0], [1, 1], [-1, 2], [10**6, 10**6], {"b64": "AA=="}),
]
# Far below the defaults, so that what they admit is also quick to build and to run.
TIGHT_LIMITS = {
    "MAX_ACTIVATION_BYTES": 1 << 18,
    "MAX_WEIGHT_BYTES": 1 << 22,
    "MAX_TABLE_ELEMENTS": 1 << 18,
    "MAX_OPERATIONS": 3000,
}


class Choices:
    def __init__(self, data):
        self._bytes = iter(data)

    def below(self, count):
        return int.from_bytes(bytes(next(self._bytes, 0) for _ in range(1 + (count > 256)))) % count

    def of(self, items):
        return items[self.below(len(items))]

    def damaged_json(self, document):
        document = json.loads(
            json.dumps(document)
        )  # a deep copy would keep parts shared, and damage multiply
        for _ in range(1 + self.below(3)):
            if found := list(_places(document)):
                (holder, key), (donor, donor_key) = self.of(found), self.of(found)
                how = self.below(8)
                if how == 0:
                    del holder[key]
                else:
                    holder[key] = copy.deepcopy(donor[donor_key] if how == 1 else self.of(ODDITIES))
        return document

    def damaged_bytes(self, data):
        data = bytearray(data)
        for _ in range(1 + self.below(3)):
            at, how = self.below(len(data) + 1), self.below(8)
            if how == 0:
                del data[at : at + self.below(256)]
            elif how == 1:
                data[at:at] = data[self.below(len(data) + 1) :][: self.below(32)]
            elif how == 2:
                data[at:at] = self.of(
                    [b"NaN", b"1e999", b"\0", b"\xff", b'"', b"\n", b",", b"[", b"null", b"-"]
                )
            else:
                data[at : at + 1] = [self.below(256)]
        return bytes(data)


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        if not str(key).endswith(("initializer", "regularizer", "constraint", "compile_config")):
            yield value, key
            yield from _places(value[key])


@cache
def _archives():
    paths = sorted(
        [*TESTS.glob("cuda/models/*.keras"), *TESTS.glob("fuzz/*.keras"), TESTS / "api/pruned/model.keras"]
    )
    return [
        {name: archive.read(name) for name in archive.namelist()} for archive in map(zipfile.ZipFile, paths)
    ]


def _zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def _plan_or_run(data, runs):
    """Compiling takes ten times as long as all that comes before, so most cases stop short of it."""
    if not runs:
        with open_model(data) as saved:
            lowered = lower(saved)
            stored = saved.read_weights(lowered.needs)
        weights = [stored[spec] for spec in lowered.weights]
        Build.of(lowered.graph, weights, Options()).plan.packed_weights(weights)
        return
    model = fastinfer.load(data, threads=1)
    shapes = [[2, *(3 if size is None else size for size in x.shape[1:])] for x in model.inputs]
    model.predict(
        [
            np.full(shape, "a" if x.dtype == "string" else 1)
            for shape, x in zip(shapes, model.inputs, strict=True)
        ]
    )


def config_and_wiring(choices):
    members, runs = dict(choices.of(_archives())), choices.below(8) == 0
    members["config.json"] = json.dumps(choices.damaged_json(json.loads(members["config.json"])))
    if choices.below(8) == 0:
        members["metadata.json"] = json.dumps(
            {"keras_version": choices.of(["1.2.2", "2.2.4", "2.13.1", "3.1.0"])}
        )
    _plan_or_run(_zipped(members), runs)


def weight_binding(choices):
    """It changes what HDF5 holds. HDF5's own bytes are another project's to parse."""
    members = None if choices.below(2) else dict(choices.of(_archives()))
    buffer = io.BytesIO(
        members["model.weights.h5"] if members else (TESTS / "api/pruned/model.h5").read_bytes()
    )
    arrays = [
        *(np.ones(shape) for shape in ((), (0,), (3,), (2, 3))),
        np.array([b"a", b"\xff/"]),
        np.ones(2, "c8"),
        "x",
    ]
    with h5py.File(buffer, "a") as file:
        for _ in range(1 + choices.below(3)):
            file.visit((names := []).append)
            name, other, how = choices.of(names or ["/"]), choices.of(names or ["/"]), choices.below(7)
            item = file[name]
            if how < 2:
                holder = file if choices.below(4) == 0 else item
                key = choices.of([*holder.attrs, "weight_names", "layer_names", "layer_names0", "name"])
                old = holder.attrs.get(key)
                holder.attrs[key] = (
                    old[::-1][how:]
                    if isinstance(old, np.ndarray) and old.ndim and choices.below(2)
                    else choices.of(arrays)
                )
            elif name != "/":
                del file[name]
                if how == 3:
                    file[name] = choices.of(arrays)
                elif how == 4 and isinstance(item, h5py.Dataset):
                    file[name] = np.full(
                        item.shape, choices.of([0, 1, 255]), choices.of(["f2", ">f8", "i8", "u1", "?", "S2"])
                    )
                elif how == 5:
                    file.create_group(name)
                elif how == 6 and isinstance(file.get(other), h5py.Group) and "9" not in file[other]:
                    file[other]["9"] = item
    _plan_or_run(
        _zipped(members | {"model.weights.h5": buffer.getvalue()}) if members else buffer.getvalue(), False
    )


@cache
def _functions():
    return [
        x
        for each in json.loads((TESTS / "layers/code/bytecode.json").read_text()).values()
        for x in each.values()
    ]


def bytecode(choices):
    text, *rest = choices.of(_functions())
    function = [base64.b64encode(choices.damaged_bytes(base64.b64decode(text))).decode(), *rest]
    if choices.below(8) == 0:
        function = choices.damaged_json([text, *rest])
    layer = {
        "class_name": "Lambda",
        "config": {"name": "f", "batch_input_shape": [None, 4], "function": function},
    }
    with open_model(
        json.dumps({"class_name": "Sequential", "config": [layer]}).encode(), _no_weights()
    ) as saved:
        lower(saved)


@cache
def _no_weights():
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file.attrs["layer_names"] = np.array([], "S1")
    return buffer.getvalue()


@cache
def _server():
    from fastinfer.serve.grpc_server import GrpcServer
    from fastinfer.serve.http import Application
    from fastinfer.serve.metrics import Metrics
    from fastinfer.serve.repository import Repository
    from fastinfer.serve.settings import Limits, ModelSource, Settings

    sources = (
        ModelSource("mixed", TESTS / "fuzz/mixed.keras"),
        ModelSource("plain", TESTS / "../examples/sensor.keras"),
    )
    repository, metrics = Repository(settings := Settings(sources, limits=Limits(1 << 16))), Metrics(Path())
    repository.refresh()
    return (
        asyncio.new_event_loop(),
        Application(repository, metrics, settings),
        dict(ChainMap(*GrpcServer(repository, metrics, settings).methods.values())),
    )


async def _over_grpc(method, data):
    from fastinfer.serve.status import as_refusal

    try:
        await method(data)
    except Exception as error:
        _expect(as_refusal(error).code.http)


async def _over_rest(application, path, headers, body):
    reply = application.answer(b"POST", path, {key.encode(): x.encode() for key, x in headers.items()}, body)
    _expect((reply if isinstance(reply, tuple) else await reply)[0])


def _expect(status):
    assert status in (200, 400, 404, 413, 501), status
    if status != 200:
        raise fastinfer.InputError("refused")


def requests(choices):
    from fastinfer.serve.messages import MESSAGES

    (loop, application, services), form = _server(), choices.below(6)
    columns = {"age": [[0.5, 2]], "ids": [[1, 2]], "word": [["a"]], "flag": [[True]], "half": [[1.5]]}
    kinds = {
        "age": ("FP32", 1),
        "ids": ("UINT8", 4),
        "word": ("BYTES", 7),
        "flag": ("BOOL", 10),
        "half": ("FP16", 19),
    }
    if form == 0:
        fields = {
            "age": "float_val",
            "ids": "int_val",
            "word": "string_val",
            "flag": "bool_val",
            "half": "half_val",
        }
        values = {name: x[0] for name, x in columns.items()} | {"word": [b"a"], "half": [15360]}
        inputs = {
            name: {
                "dtype": kinds[name][1],
                "tensor_shape": {"dim": [{"size": 1}, {"size": len(x)}]},
                fields[name]: x,
            }
            for name, x in values.items()
        }
        data = MESSAGES["PredictRequest"](model_spec={"name": "mixed"}, inputs=inputs).SerializeToString(
            deterministic=True
        )
        method = services[choices.of(["Predict"] * 4 + ["GetModelMetadata", "GetModelStatus"])]
        loop.run_until_complete(_over_grpc(method, choices.damaged_bytes(data)))
        return
    tensors = [
        {"name": name, "datatype": kinds[name][0], "shape": [1, len(x[0])], "data": x}
        for name, x in columns.items()
    ]
    binary = [
        tensors[0] | {"parameters": {"binary_data_size": 8}},
        tensors[2] | {"parameters": {"binary_data_size": 5}},
    ]
    path, document, tail = [
        ("/v1/models/mixed:predict", {"inputs": columns, "signature_name": ""}, b""),
        (
            "/v1/models/mixed/versions/1:predict",
            {"instances": [{name: x[0] for name, x in columns.items()}]},
            b"",
        ),
        ("/v1/models/plain:predict", {"instances": [[[1.5]] * 50]}, b""),
        (
            "/v2/models/mixed/infer",
            {
                "inputs": tensors,
                "id": "a",
                "outputs": [{"name": "output_0", "parameters": {"binary_data": True}}],
            },
            b"",
        ),
        (
            "/v2/models/mixed/infer",
            {"inputs": [*binary, tensors[1], *tensors[3:]]},
            struct.pack("<2fIc", 1, 2, 1, b"a"),
        ),
    ][form - 1]
    how, headers = choices.below(8), {}
    text = json.dumps(choices.damaged_json(document) if how > 2 else document).encode()
    if tail or how == 3:
        headers["inference-header-content-length"] = choices.of([str(len(text))] * 5 + ["0", "²", "٣", "-1"])
    body = choices.damaged_bytes(text + tail) if how == 0 else text + tail
    if how == 1:
        headers["content-encoding"], body = "gzip", choices.damaged_bytes(gzip.compress(body, mtime=0))
    target = choices.damaged_bytes(path.encode()) if how == 2 else path.encode()
    loop.run_until_complete(_over_rest(application, target, headers, body))


@cache
def _tables():
    import pyarrow as pa
    from pyarrow import parquet

    rows = [{"a": 1.5, "b": 2, "c": 3}, {"a": -4e-3, "b": 5, "c": 6}]
    buffers = [io.BytesIO() for _ in range(3)]
    np.save(buffers[0], np.ones((2, 3), "float32"))
    np.savez(buffers[1], x=np.ones((2, 3), "int16"))
    parquet.write_table(pa.Table.from_pylist(rows), buffers[2])
    text = 'a,b,c\n1.5,2,"3"\n-4e-3,5,6\n'
    return [
        *(
            ("csv", x)
            for x in (
                text.encode(),
                text.encode("utf-16"),
                b"1,5;2;3\r\n4;5;6\r\n",
                gzip.compress(text.encode(), mtime=0),
            )
        ),
        *(("json", json.dumps(x).encode()) for x in (rows, [[1, 2, 3]] * 2, {"instances": [[1, 2, 3]]})),
        ("jsonl", "\n".join(map(json.dumps, rows)).encode()),
        *zip(("npy", "npz", "parquet"), (x.getvalue() for x in buffers), strict=True),
    ]


def tables(choices):
    from fastinfer.scoring.parts import Request
    from fastinfer.scoring.sources import read_parts

    suffix, data = choices.of(_tables())
    is_json = suffix == "json" and choices.below(2)
    data = (
        json.dumps(choices.damaged_json(json.loads(data))).encode()
        if is_json
        else choices.damaged_bytes(data)
    )
    port = Port(
        "x",
        choices.of([(None, 3), (None, 3), (None, None), (None, 3, 1)]),
        choices.of(["float32", "float32", "int32", "string"]),
    )
    request = Request(
        [port],
        choices.of([1, 100]),
        **choices.of([{}, {}, {"missing": 0.0}, {"columns": ["a:c"], "keep": ["b"]}]),
    )
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / f"rows.{suffix}").write_bytes(data)
        with read_parts(path, None, request) as parts:
            flatten([part.inputs for part in parts])


TARGETS = {
    x.__name__: x
    for x in (config_and_wiring, weight_binding, saved_models, checkpoints, tfjs, bytecode, requests, tables)
}


def is_accepted(target, data):
    usual = {name: getattr(limits, name) for name in TIGHT_LIMITS}
    vars(limits).update(TIGHT_LIMITS)
    try:
        TARGETS[target](Choices(data))
    except fastinfer.FastInferError:
        return False
    finally:
        vars(limits).update(usual)
    return True
