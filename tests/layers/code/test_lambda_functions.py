"""Each function that a Lambda layer may call, against the real one."""

import inspect
import math
from operator import attrgetter

import numpy as np
import pytest
from lambda_files import dumped, model_of
from reference import assert_close, normal

import fastinfer
from fastinfer.formats import open_model
from fastinfer.graph import oracle
from fastinfer.layers.code import signatures
from fastinfer.layers.code.functions import CALLEES, REQUIRED, callees_of, defined_as
from fastinfer.layers.code.library import find_function
from fastinfer.lowering.lower import lower

X = normal(2, 4, 4, 3)
# The table, the version of the file's Keras, and how the code names the module.
MODULES = [
    ("tensorflow", "2.15.0", "tf"),
    ("tensorflow_1", "2.15.0", "tf.compat.v1"),
    ("backend", "2.15.0", "K"),
    ("backend", "3.16.0", "tf.keras.backend"),
    ("agreed", "3.16.0", "K"),
    ("ops", "3.16.0", "ops"),
    ("activations", "2.15.0", "keras.activations"),
    ("activations", "3.16.0", "keras.activations"),
    ("applications", "2.15.0", "keras.applications"),
    ("applications", "3.16.0", "keras.applications"),
]
DROPPED_BY_KERAS_3 = ("in_train_phase", "regnet.preprocess_input", "resnet_rs.preprocess_input")


@pytest.fixture
def globals_of(keras2, keras3):
    import tensorflow as tf

    usual = {"tf": tf, "K": keras2.backend, "ops": keras3.ops, "np": np, "math": math, "x": tf.constant(X)}
    return lambda version: usual | {"keras": keras3 if version >= "3" else keras2}


def real_functions(module, prefix, names):
    for name, callee in CALLEES[module].items():
        if name in DROPPED_BY_KERAS_3 and not hasattr(eval(prefix, names), name.partition(".")[0]):
            continue
        yield name, callee, eval(f"{prefix}.{name}", names)


def plain(default):
    if default is inspect.Parameter.empty:
        return REQUIRED
    return (
        default.__name__.removesuffix("_window") if callable(default) else getattr(default, "name", default)
    )


@pytest.mark.parametrize(("module", "version", "prefix"), [x for x in MODULES if x[0] != "agreed"])
def test_parameters_and_defaults(module, version, prefix, globals_of):
    wrong = []
    for name, callee, function in real_functions(module, prefix, globals_of(version)):
        real = list(inspect.signature(function).parameters.values())
        for i, (key, default) in enumerate(callee.parameters.items()):
            # A default of None that the function does not accept may be recorded as none at all.
            allowed = (
                (plain(real[i].default), REQUIRED) if real[i].default is None else (plain(real[i].default),)
            )
            if key.lstrip("*") != real[i].name or default not in allowed:
                wrong.append(f"{name} has no {key}={default}: {inspect.signature(function)}")
    assert not wrong, "\n".join(wrong)


def test_what_is_settled_as_the_backends_is_not_in_keras_ops(keras3):
    names = [each.partition(":")[0] for row in signatures.ONLY_IN_BACKEND for each in row.split()]
    assert not [name for name in names if hasattr(keras3.ops, name)]


MATRIX, PLANES, SIGNAL = "x[:, 0]", "x[..., 0]", "x[:, :, 0, 0]"
IDS, KERNEL = "np.array([1, 0], 'int32')", "np.array([[[[1, 2], [3, 4], [5, 6]]]] * 2, 'float32')"
COMPLEX, BLOCKS = f"tf.complex({PLANES}, -{PLANES})", "tf.concat([x] * 4, 3)"
# By the name of a parameter. The others get the input, with its rows reversed.
ARGUMENTS = {
    "axis": "1", "dtype": "'int32'", "min_value": "-0.5", "max_value": "0.5", "x_min": "-0.5", "x_max": "0.5",
    "clip_value_min": "-0.5", "clip_value_max": "0.5", "shape": "(-1, 6, 8)", "newshape": "(-1, 6, 8)",
    "pattern": "(0, 2, 1, 3)", "rep": "2", "axes": "[1]", "n": "(1, 2, 1, 1)", "multiples": "(1, 2, 1, 1)",
    "paddings": "((0, 0), (1, 2), (0, 1), (0, 0))", "pad_width": "((0, 0), (1, 2), (0, 1), (0, 0))",
    "repeats": "2", "shift": "1", "clip_norm": "1.0", "ksize": "[1, 2, 2, 1]", "strides": "[1, 1, 1, 1]",
    "padding": "'SAME'", "block_size": "2", "size": "(5, 7)", "target_height": "6", "target_width": "3",
    "central_fraction": "0.5", "delta": "0.1", "contrast_factor": "0.7", "saturation_factor": "0.7",
    "filter": KERNEL, "filters": KERNEL, "kernel": KERNEL, "sizes": "[1, 2, 2, 1]", "ksizes": "[1, 2, 2, 1]",
    "rates": "[1, 1, 1, 1]", "frame_length": "2", "frame_step": "1", "pool_size": "(2, 2)", "k": "2",
    "fill_value": "1.5", "axis1": "1", "axis2": "3", "source": "1", "destination": "3", "threshold": "0.2",
    "default_value": "3.0", "output_size": "(2, 2)", "sequence_length": "2", "sequence_stride": "1",
    "fft_length": "2", "num_lower": "1", "num_upper": "0", "q": "0.3", "kernel_size": "2", "indices": IDS,
}  # fmt: skip
# By a function's name, with its module if they differ: all its arguments.
SPECIAL = {
    "concat": "[x, -x], 1", "concatenate stack": "[x, -x]{axis}", "add_n hstack vstack dstack": "[x, -x]",
    "matmul dot": f"{PLANES}, -{PLANES}", "batch_dot": f"{PLANES}, -{PLANES}", "squeeze": "x[:, :1], 1",
    "any all reduce_any reduce_all logical_not": "x > 1",
    "logical_and logical_or logical_xor": "x > 0, x > 1",
    "pow power": "x * x, x", "split array_split": "x, 2, 1", "unstack": "x[0]", "scalar_mul": "2.0, x",
    "log log1p log2 log10 rsqrt adjust_gamma": "x * x", "acosh arccosh": "x * x + 1",
    "asin acos atanh arcsin arccos arctanh erfinv": "x / 9", "where switch": "x > 0, x, -2 * x",
    "tensordot": f"{PLANES}, x[0], 1", "einsum": "'bijc,bjkc->bik', x, -x", "constant": "[1.5, 2]",
    "zeros ones": "(2, 3)", "fill full": "(2, 3), 1.5", "range arange": "5", "linspace": "0.0, 2.0",
    "broadcast_to": "x[:1], (2, 4, 4, 3)", "ensure_shape": "x, (None, 4, 4, 3)", "tf.reverse": "x, [1]",
    "slice": "x, (0, 1, 1, 0), (1, 2, 2, 3)", "strided_slice": "x, (0, 1), (1, 3)", "one_hot": f"{IDS}, 3",
    "bias_add": "x, x[0, 0, 0]", "tf.batch_normalization": "x, 0.5, 2.0, 1.0, 3.0, 0.1",
    "ops.batch_normalization": "x, x[0, 0, 0], x[0, 0, 1] ** 2, -1",
    "pool": "x, [2, 2], 'MAX', padding='SAME'",
    "max_pool1d avg_pool1d": f"{MATRIX}, 2, 1, 'SAME'", "max_pool3d avg_pool3d": "x[..., None], 2, 1, 'SAME'",
    "pool3d": "x[..., None], (2, 2, 2)", "conv1d": f"{MATRIX}, {KERNEL}[0], 1, 'SAME'",
    "depth_to_space": f"{BLOCKS}, 2", "space_to_batch space_to_batch_nd": "x, [2, 2], [[0, 0], [1, 1]]",
    "v1.space_to_batch": "x, [[0, 0], [1, 1]], 2", "batch_to_space": "x, [1, 2], [[0, 0], [1, 1]]",
    "v1.batch_to_space": "tf.concat([x, x], 0), [[0, 0], [1, 1]], 2", "v1.expand_dims": "x, 1",
    "crop_to_bounding_box": "x, 1, 0, 2, 3", "pad_to_bounding_box": "x, 1, 0, 6, 5", "glu": "x, 1",
    "grayscale_to_rgb": "x[..., :1]",
    "rgb_to_hsv hsv_to_rgb adjust_hue adjust_saturation": "1 / (1 + x * x){rest}",
    "convert_image_dtype": "1 / (1 + x * x), 'uint8'",
    "tf.fft tf.ifft fft2d ifft2d tf.irfft irfft2d": COMPLEX,
    "tf.real tf.imag angle conj": COMPLEX, "inverse_stft": f"{COMPLEX}[..., :2], 2, 1",
    "ops.fft fft2 ifft2 ops.irfft": "(x, -x)", "istft": "(x, -x), 4, 2, 4", "ops.extract_patches": "x, 2",
    "K.repeat": f"{SIGNAL}, 2", "temporal_padding": MATRIX, "spatial_3d_padding": "x[..., None]",
    "K.resize_images": "x, 2, 3, 'channels_last'", "take_along_axis": f"{SIGNAL}, {IDS}[:, None], 1",
    "epsilon floatx image_data_format": "", "dot_product_attention": "x, -x, x * x", "K.pow": "x, 2",
    "crop_images": "x, 1, 0, 1, 2", "pad_images": "x, 1, 0, 1, 2",
    "ops.norm": SIGNAL, "outer": "x[0, 0], x[1, 1]",
    "rms_normalization layer_normalization": "x",
}  # fmt: skip
BY_NAME = {name: arguments for names, arguments in SPECIAL.items() for name in names.split()}
# For the functions that give no tensor.
USES = {
    "epsilon ndim": "x * {}", "int_shape ops.shape": "x * {}[1]", "dtype floatx": "tf.cast(x > 0, {})",
    "image_data_format": "tf.keras.backend.spatial_2d_padding(x, data_format={})",
}  # fmt: skip
USE_OF = {name: use for names, use in USES.items() for name in names.split()}


def call_of(prefix, name, callee):
    """A call with the arguments that the function needs, and so with its defaults."""
    last = name.rpartition(".")[2]
    short = {"tf.compat.v1": ["v1", "tf"], "tf.keras.backend": ["K"]}.get(prefix, [prefix])
    keys = [*(f"{each}.{last}" for each in short), last]
    needed = [key for key, default in callee.parameters.items() if default is REQUIRED][1:]
    rest = "".join(f", {ARGUMENTS.get(key, 'x[:, ::-1]')}" for key in needed)
    listed = next((BY_NAME[key] for key in keys if key in BY_NAME), "x{rest}")
    call = f"{prefix}.{name}({listed.format(axis=', 1' * ('axis' in needed), rest=rest)})"
    return next((USE_OF[key] for key in keys if key in USE_OF), "{}").format(call)


def results_of(source, folder, version, count=1):
    """By the oracle, since compiling each would take long."""
    path = model_of(folder, {"f": dumped(f"lambda x: {source}")}, version, X.shape[1:], count)
    with open_model(path, None) as saved:
        return oracle.run(lower(saved).graph, [], [X])


def assert_all_match(sources, names, folder, version, real_sources=None):
    import tensorflow as tf

    wrong = []
    for source, real in zip(sources, real_sources or sources, strict=True):
        try:
            expected = [np.asarray(y) for y in tf.nest.flatten(eval(real, names))]
            if expected[0].dtype.kind == "c":
                expected, source = (
                    [expected[0].real + 2 * expected[0].imag],
                    (f"tf.math.real({source}) + 2 * tf.math.imag({source})"),
                )
            assert_close(list(results_of(source, folder, version, len(expected))), expected)
        except Exception as error:
            wrong.append(f"{source}: {type(error).__name__} {' '.join(str(error).split())[:300]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(("module", "version", "prefix"), MODULES)
def test_every_function_with_its_defaults(module, version, prefix, globals_of, keras3, tmp_path):
    names = globals_of(version)
    calls = {name: call_of(prefix, name, callee) for name, callee, _ in real_functions(module, prefix, names)}
    if module == "tensorflow_1":  # the others are TensorFlow 2's own
        calls = {name: x for name, x in calls.items() if CALLEES[module][name].module == module}
    assert_all_match(calls.values(), names, tmp_path, version)
    if module == "agreed":
        shared = [x for name, x in calls.items() if hasattr(keras3.ops, name)]
        assert_all_match(shared, names | {"K": keras3.ops}, tmp_path, version)


def test_what_people_write(globals_of, tmp_path):
    methods = ("BILINEAR", "NEAREST_NEIGHBOR", "BICUBIC", "AREA")
    sources = [
        *(
            f"tf.image.resize(x, (7, 3), tf.image.ResizeMethod.{x})"
            for x in (*methods, "LANCZOS3", "GAUSSIAN")
        ),
        *(
            f"tf.compat.v1.image.resize(x, (7, 3), tf.compat.v1.image.ResizeMethod.{x}, True)"
            for x in methods
        ),
        "tf.image.resize(x, tf.shape(x)[1:3] * 2)",
        "tf.image.resize(x, [tf.shape(x)[1] // 2, x.shape[2] + 1], method='nearest', name='smaller')",
        "K.resize_images(x, 2, 3, 'channels_first', 'bilinear')",
        "K.pool2d(x, (3, 2), (2, 1), 'same', pool_mode='avg')",
        "K.batch_dot(x, x, axes=[2, 1]), K.batch_dot(x[:, 0, 0], x[:, 1, 1], -1)",
        "K.batch_dot(x[..., 0], x[:, 0, :, 0])",
        "K.dot(x, K.constant(np.array([[1, 2], [3, 4], [5, 6]])))",
        "K.mean(x > 0, axis=1), K.relu(x, 0.1, 1.0), K.sqrt(x)",
        "K.clip(x, 0.1, None), tf.squeeze(x[:, :1], [])",
        "K.switch(x[:, :, 0, 0] > 0, x, -x), K.switch(x[0, 0, 0] > 0, x, -x)",
        "tf.compat.v1.where(x[:, 0, 0, 0] > 0, x, -x)",
        "tf.where(x[0, 0, 0] > 0, x, 0.0), tf.compat.v1.reduce_sum(x, 1, keep_dims=True)",
        "tf.reshape(x, [-1] + x.get_shape().as_list()[2:]) * len(x.shape) * x.shape.ndims",
        "tf.reshape(x, (-1, np.prod(K.int_shape(x)[1:]))) / float(x.shape[-1]) ** 0.5",
        "tf.cast(x == x[:, ::-1], x.dtype) + tf.cast(x != 0, tf.float32) * np.pi",
        "x / math.sqrt(max(2, min(3, 4)))",
        "abs(x) + sum([x, x * x]) + pow(x, 2) + int(2.5) + abs(-2) + tf.minimum(x, float('inf'))",
        "(x - [1, 2, 3]) / (np.array([0.2, 0.4, 0.5]) * 255) + tf.constant(2.0, shape=(3,))",
        "tf.cast(x, tf.float64) + tf.constant(0.1, tf.float64)",
        "K.sum(x, axis=list(range(1, K.ndim(x)))), tf.nn.top_k(x, 2).indices",
        "tf.abs(tf.signal.stft(tf.reshape(x, (-1, 48)), 16, 8, window_fn=tf.signal.hamming_window)[:, 1:])",
        "keras.applications.vgg16.preprocess_input(tf.transpose(x, (0, 3, 1, 2)), 'channels_first')",
        "keras.applications.densenet.preprocess_input(tf.transpose(x, (0, 3, 1, 2)), 'channels_first')",
    ]
    assert_all_match([f"({x})" for x in sources], globals_of("2.15.0"), tmp_path, "2.15.0")
    sources = [
        "x * (ops.shape(x)[1] * 0.5)",
        "ops.reshape(x, (-1,) + ops.shape(x)[2:])",
        "tf.split(x, [1, 3], 1)",
    ]
    assert_all_match(sources, globals_of("3.16.0"), tmp_path, "3.16.0")


def test_tf_is_the_tensorflow_that_saved_the_file(globals_of, tmp_path):
    names, old = globals_of("2.15.0"), "tf.compat.v1"
    in_both = [
        "tf.argmax(x, 1)",
        "tf.reduce_sum(x, 1, keepdims=True)",
        "tf.expand_dims(x, 1)",
        "tf.where(x > 0, x, -x)",
    ]
    only_old = [
        "tf.image.resize_images(x, (7, 9))",
        "tf.image.resize(x, (7, 9), align_corners=True)",
        "tf.log(x * x)",
    ]
    for version, sources in [
        ("2.2.4", ["tf.image.resize(x, (7, 9))", "tf.where(x[:, 0, 0, 0] > 0, x, -x)", *only_old, *in_both]),
        *((version, only_old + in_both) for version in ("2.2.4-tf", "2.3.1", "2.15.0")),
    ]:
        assert_all_match(sources, names, tmp_path, version, [x.replace("tf", old) for x in sources])
    bilinear = "K.resize_images(x, 2, 2, 'channels_last', 'bilinear')"
    assert_all_match([bilinear], names, tmp_path, "2.3.1", [f"{old}.image.resize_bilinear(x, (8, 8))"])
    for source in (
        *("tf.image.resize(x, (7, 9))", "tf.where(x[:, 0, 0, 0] > 0, x, -x)", "tf.argmax(x, 1, 'int32')"),
        *(bilinear, "x == 1", "K.batch_dot(x, x, 3)"),
    ):
        with pytest.raises(fastinfer.UnsupportedError, match=r"(TensorFlow|Keras).*custom_objects"):
            results_of(source, tmp_path, "2.2.4-tf")


def test_a_module_and_a_name_lead_to_that_function(globals_of):
    """Or to none, for every function of the modules that define the listed ones."""
    import tensorflow as tf

    names, found, others = globals_of("3.16.0"), 0, set()
    real = [f for module, _, prefix in MODULES[:6] for _, _, f in real_functions(module, prefix, names)]
    for module in {inspect.getmodule(function) for function in real}:
        for function in filter(inspect.isfunction, vars(module).values()):
            dotted = defined_as(function.__module__, function.__name__)
            # Of the wrappers of kernels, only those of one operand count, under their public name.
            if dotted and dotted.startswith("tensorflow.") and ".gen_" not in function.__module__:
                public = attrgetter(dotted.partition(".")[2])(tf).__name__
                # TensorFlow 1's reductions only have more parameters.
                others |= {function.__name__} - {public.removesuffix("_v1")}
            found += bool(dotted and callees_of(dotted))
    assert found > 300
    assert others <= {"mod", "avg_pool2d"}, others  # each has the meaning of the one that is found
    assert find_function("keras.src.ops.nn", "gelu") and find_function("tensorflow.nn", "relu6")
    for module, name in [
        ("__main__", "relu"),
        ("builtins", "abs"),
        ("keras.ops", "add"),
        ("mine.keras.ops", "sin"),
    ]:
        assert find_function(module, name) is None
