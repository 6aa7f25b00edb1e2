"""Graphs without control flow, against TensorFlow."""

from dataclasses import replace

import numpy as np
import pytest
from lowered_functions import lower, lower_data, trace
from reference import normal

from fastinfer.errors import InputError, UnsupportedError
from fastinfer.formats.tensorflow.concrete import read_concrete
from fastinfer.layers.tensorflow import assigned, influential, objections

tf = pytest.importorskip("tensorflow")


def test_sizes_stay_open_and_rows_independent():
    kernel = tf.constant(normal(4, 6))

    @tf.function
    def inner(x):
        return tf.tensordot(x, kernel, 1), tf.unique(tf.reshape(x, [-1]))[0]

    def function(x):
        rows, steps = tf.shape(x)[0], tf.shape(x)[1]
        tf.debugging.assert_equal(tf.shape(x), tf.shape(x + 1))
        heads = tf.reshape(inner(x)[0], [rows, steps, 2, 3])
        places = tf.cast(tf.range(steps), tf.float32)[None, :, None]
        return [
            heads[:, : steps - 1],
            tf.concat([x + places, tf.fill([rows, 1, 4], 2.0)], 1),
            tf.tile(x[:, :1], [1, steps, 2]),
            tf.pad(x, [[0, 0], [1, steps], [0, 0]], constant_values=3.0),
            *tf.split(x, [1, -1], 2),
        ]

    assert lower(function, (None, None, 4)).agrees(normal(3, 5, 4), normal(1, 2, 4)).has_independent_rows


def assorted(x):
    """Of x[batch, 4, 6, 4]."""
    nn, image, raw, kernel = tf.nn, tf.image, tf.raw_ops, normal(3, 3, 4, 4)
    rows, ids = tf.reshape(x, [-1, 24, 4]), tf.cast(abs(x[:, 0, :, 0]) * 2, tf.int32) % 4
    ones, spectrum = tf.ones(4), tf.signal.fft2d(tf.complex(x, -x * x))
    moves = tf.tile([[1, 0.1, 0.3, 0, 1, 0.2, 0, 0]], [tf.shape(x)[0], 1])
    return [
        *(
            nn.leaky_relu(x),
            nn.relu6(x),
            nn.elu(x),
            nn.selu(x),
            nn.softplus(x),
            nn.silu(x),
            nn.log_softmax(x),
        ),
        *(nn.avg_pool2d(x, 2, 2, "VALID"), nn.max_pool2d(x, 3, 2, "SAME"), nn.lrn(x), nn.bias_add(x, ones)),
        *(nn.conv2d(x, kernel, 1, "SAME", dilations=2), nn.depthwise_conv2d(x, kernel, [1] * 4, "VALID")),
        *(nn.atrous_conv2d(x, kernel, 2, "SAME"), nn.conv1d(rows, kernel[0], 2, "VALID")),
        nn.conv2d(x, kernel, 1, [[0, 0], [1, 2], [0, 1], [0, 0]]),
        nn.conv2d_transpose(x, kernel, [tf.shape(x)[0], 8, 12, 4], 2),
        raw.FusedBatchNormV3(x=x, scale=ones, offset=ones, mean=ones, variance=ones / 99, is_training=False)[
            0
        ],
        raw.FusedBatchNormV3(x=x, scale=ones * 2, offset=ones, mean=[], variance=[])[0],
        *(nn.depth_to_space(x, 2), nn.space_to_depth(x, 2), *nn.top_k(rows, 2), tf.sort(rows)),
        *(
            image.resize(x, [7, 5]),
            image.resize(x, [7, 5], "nearest"),
            raw.ResizeBilinear(images=x, size=[7, 5]),
        ),
        image.extract_patches(x, [1, 2, 2, 1], [1, 2, 1, 1], [1] * 4, "SAME"),
        raw.ImageProjectiveTransformV3(
            images=x, transforms=moves, output_shape=[4, 6], fill_value=0.5, interpolation="BILINEAR"
        ),
        *(tf.argmax(x, 1), tf.argmin(x, 2, tf.int32), tf.cumsum(x, 1), tf.cumsum(x, 2, True, True)),
        *(
            tf.reduce_any(x > 1, 1),
            tf.reduce_prod(x, [1]),
            tf.reduce_min(x, -1, True),
            tf.reduce_mean(ids, 1),
        ),
        *(tf.one_hot(ids, 3), tf.one_hot(ids, 3, 2, -1, 1), tf.gather(rows, ids, axis=1, batch_dims=1)),
        *(tf.gather_nd(rows, ids[..., None], 1), tf.reverse_sequence(x, ids[:, 0], 1), tf.roll(x, 1, 2)),
        *(tf.pad(x, [[0, 0], [1, 2], [0, 0], [1, 1]], "REFLECT"), tf.slice(x, [0, 1, 0, 1], [-1, 2, -1, 2])),
        *(
            x[..., ::-2, None],
            x[:, ids[0, 0], None, 1:, -ids[0, 1]],
            tf.squeeze(x[:, :1], 1),
            *tf.unstack(x, axis=1),
        ),
        *(tf.linalg.band_part(x, -1, 0), tf.linalg.diag(rows), tf.matmul(x, x, transpose_b=True)),
        *(tf.einsum("bijc,bkjc->bik", x, x), tf.add_n([x, x, x]), tf.clip_by_value(x, -0.5, 1)),
        *(raw.Select(condition=ids[:, 0] > 0, x=x, y=-x), tf.math.divide_no_nan(x, tf.round(x)), -ids // 3),
        *(tf.ensure_shape(x, [None, 4, None, 4]), tf.ones_like(x) * tf.linspace(0.0, 1.0, 4), tf.tan(x / 4)),
        *(tf.math.angle(spectrum + 1j), tf.math.imag(spectrum), tf.where(x > 0, 1.0, x), tf.sign(x) * x**3),
    ]


@pytest.mark.parametrize("is_stripped", [False, True])
def test_attributes_with_and_without_their_defaults(is_stripped):
    concrete, ports = trace(assorted, (None, 4, 6, 4))
    function, library = read_concrete(concrete)
    for op in concrete.graph.get_operations() if is_stripped else ():
        for each in op.op_def.attr:
            if each.HasField("default_value") and op.node_def.attr[each.name] == each.default_value:
                function.nodes[op.name].attributes.pop(each.name, None)
    replace(lower_data(function, library, ports), concrete=concrete).agrees(normal(3, 4, 6, 4))


def test_complex_numbers_halves_and_bits(keras3):
    def function(x):
        spectrum = tf.signal.rfft(x) * tf.constant(1 + 2j, tf.complex64)
        half = tf.cast(tf.round(x * 4), tf.float16) * tf.constant(0.5, tf.float16)
        brain = tf.cast(tf.round(x), tf.bfloat16) + tf.constant(2, tf.bfloat16)
        return [
            tf.abs(spectrum),
            tf.signal.irfft(spectrum),
            tf.cast(half, tf.float32) + tf.cast(brain, tf.float32),
            keras3.ops.argmin(x, -1),
            tf.math.erfc(x) * x,
            tf.nn.gelu(x),
        ]

    lower(function, (None, 8)).agrees(np.concatenate([normal(3, 8), [[0, -0.0, *[1] * 6]]], dtype="float32"))


def test_an_id_out_of_range_is_an_input_error():
    table = tf.Variable(normal(5, 3))
    compiled = lower(lambda ids: tf.gather(table, ids), ((None, 2), "int32")).agrees(np.int32([[0, 4]]))
    for wrong in (5, -1):
        with pytest.raises(InputError, match="out of range"):
            compiled.interpret(np.int32([[0, wrong]]))


def test_assertions_hold_and_keep_rows_apart():
    def function(x):
        tf.debugging.assert_less(x, 10.0)
        tf.debugging.check_numerics(1 / x, "unused")
        tf.print("never printed", x)
        return x * 2

    compiled = lower(function, (None, 2))
    assert compiled.has_independent_rows
    run = compiled.native()
    np.testing.assert_array_equal(run(np.float32([[1, 2]]))[0], [[2, 4]])
    with pytest.raises(InputError, match="assertion"):
        run(np.float32([[1, 2], [11, 1]]))
    with pytest.raises(InputError, match="NaN or infinite"):
        run(np.float32([[1, 0]]))


def test_lookups_and_hashing(keras):
    layers = [
        keras.layers.StringLookup(vocabulary=["a", "zoë"], num_oov_indices=3, mask_token=""),
        keras.layers.Hashing(7, salt=[3, 4]),
        keras.layers.IntegerLookup(vocabulary=[7, -2, 30], num_oov_indices=2),
        keras.layers.Hashing(11),
    ]

    def function(words, ids):
        swapped = tf.concat([words[:, 1:], words[:, :1]], 1)
        return layers[0](swapped), layers[1](words), layers[2](ids), layers[3](ids)

    tables = [layers[0].lookup_table, layers[2].lookup_table]
    lower(function, ((None, 2), "string"), ((None, 2), "int64"), tables=tables).agrees(
        [np.array([["a", "b"], ["zoë", ""]], object), np.int64([[30, 5], [-2, -7]])]
    )


@pytest.mark.parametrize("length", [None, 3])
def test_text_vectorization(keras, length):
    layer = keras.layers.TextVectorization(vocabulary=["the", "cat", "é"], output_sequence_length=length)
    texts = np.array([["The cat, the [DOG] \\ é!"], [""], ["  cat\t"]], object)
    lower(layer, ((None, 1), "string"), tables=[layer._lookup_layer.lookup_table]).agrees(
        texts, texts[1:], native=True
    )


def test_counting(keras):
    layers = [
        keras.layers.CategoryEncoding(5, output_mode=mode) for mode in ("count", "multi_hot", "one_hot")
    ]

    def function(ids, weights):
        weighted = tf.math.bincount(ids, weights, minlength=4, maxlength=4, axis=-1)
        return layers[0](ids), layers[1](ids), layers[2](ids[:, 0]), weighted

    compiled = lower(function, ((None, 3), "int32"), (None, 3))
    assert compiled.agrees([np.int32([[0, 4, 4], [1, 2, 3]]), normal(2, 3)]).has_independent_rows


def test_a_pattern_that_could_backtrack_is_refused():
    def function(x):
        return tf.strings.to_hash_bucket_fast(tf.strings.regex_replace(x, "(a+)+b", ""), 5)

    with pytest.raises(UnsupportedError, match="only plain characters"):
        lower(function, ((None,), "string"))


def test_objections_name_all_that_is_reached_with_its_line():
    def function(x):
        tf.linalg.svd(x)
        tf.io.write_file("never written", "")
        y = tf.cond(x[0, 0] > 0, lambda: tf.numpy_function(np.sin, [x], tf.float32), lambda: x)
        return tf.linalg.qr(x)[0], y

    found = objections(*read_concrete(trace(function, (None, 2))[0]))
    assert sorted(line.split()[2] for line in found) == ["PyFunc", "Qr", "WriteFile"]
    assert any(f"{__file__}:{function.__code__.co_firstlineno + 4})" in line for line in found)


def test_assigned_variables():
    total, calls = tf.Variable([1.0, 2.0]), tf.Variable(0.0)

    @tf.function
    def count(x):
        calls.assign_add(1.0)
        if x[0, 0] > 0:
            total.assign_add(tf.reduce_sum(x, 0))

    def function(x):
        before = total.read_value()
        count(x)
        return x * before + total

    concrete, _ = trace(function, (None, 2))
    place = {id(x): i + 1 for i, (x, _) in enumerate(concrete.graph.captures)}
    assert assigned(*read_concrete(concrete)) == {1, 2}
    assert influential(*read_concrete(concrete)) == {0, place[id(total.handle)]}
    with pytest.raises(UnsupportedError, match="assigns a variable"):
        lower(function, (None, 2))
    with pytest.raises(UnsupportedError, match="each call assigns"):
        lower(function, (None, 2), drops_writes=True)
    x = abs(normal(3, 2))
    lower(function, (None, 2), is_state=True).agrees(x, -x, x[:1], native=True)


def test_noise_stays_random(keras3):
    seeds = keras3.random.SeedGenerator(1)

    def function(x):
        return x + tf.random.uniform(tf.shape(x)), x + keras3.random.normal(tf.shape(x), seed=seeds)

    run, x = lower(function, (None, 50), drops_writes=True).native(), np.zeros((400, 50), "float32")
    (flat, bell), again = run(x), run(x)
    assert not np.array_equal(flat, again[0]) and not np.array_equal(bell, again[1])
    np.testing.assert_allclose(
        [flat.mean(), flat.var(), bell.mean(), bell.var()], [0.5, 1 / 12, 0, 1], atol=0.06
    )
    with pytest.raises(UnsupportedError, match="seed"):
        lower(lambda x: x + tf.random.stateless_normal(tf.shape(x), [1, 2]), (None, 2))


def test_positions_and_counts_that_follow_from_open_sizes(keras3):
    def function(x):
        half = tf.shape(x)[1] // 2 + 1
        ramp, kept = tf.linspace(-1.0, 1.0, tf.shape(x)[1]), tf.boolean_mask(x, [True, False, True], axis=2)
        updated = keras3.ops.slice_update(x, [0, 1, 0], x[:, :1] * 3)
        return x[:, -half:], x[:, :-half], x[:, -half], ramp, kept, updated, keras3.ops.median(x, axis=1)

    lower(function, (None, None, 3)).agrees(normal(2, 5, 3), normal(1, 4, 3))


@pytest.mark.parametrize(("padding", "counts_rows"), [("SAME", False), ("VALID", True)])
def test_pooling_with_positions(padding, counts_rows):
    def function(x):
        return tuple(tf.nn.max_pool_with_argmax(x, 3, 2, padding, include_batch_in_index=counts_rows))

    lower(function, (None, None, 5, 2)).agrees(normal(2, 6, 5, 2).round(), native=True)


def test_a_gradient_tape_inside_the_code():
    kernel = tf.constant(normal(3, 3))
    steps = tf.tanh, tf.sigmoid, tf.nn.softplus, tf.nn.softsign, tf.nn.relu, tf.nn.relu6, tf.nn.leaky_relu
    steps += tf.nn.elu, tf.nn.selu, tf.nn.silu, tf.nn.gelu, tf.nn.softmax

    def function(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as tape:
                tape.watch(x)
                h = tf.concat([x[..., 1:] * x[:, :1, -1, None], x[:, :, :-2]], -1) @ kernel * 4
                size = tf.reduce_sum(h * h, -1, keepdims=True) + 1
                bent = tf.add_n([step(h) for step in steps]) * tf.sqrt(size)
                energy = tf.reduce_mean(bent + tf.math.rsqrt(size) + tf.math.reciprocal(size), 1)
            force = tape.gradient(energy, x)
        return force, outer.gradient(force, x)

    lower(function, (None, None, 3)).agrees(normal(2, 4, 3), normal(1, 1, 3))


def test_fake_quantization():
    def function(x):
        lows, quantization = tf.constant([-1.0, 0.5, -3.0]), tf.quantization
        return (
            quantization.fake_quant_with_min_max_args(x, -1.1, 1, 4),
            quantization.fake_quant_with_min_max_vars(x, -0.3, 2.0, narrow_range=True),
            quantization.fake_quant_with_min_max_vars(x, 0.0, 0.0),
            quantization.fake_quant_with_min_max_vars_per_channel(x, lows, lows + 2.1, 3),
        )

    lower(function, (None, 3)).agrees(normal(40, 3), native=True)


def test_strings_that_are_cut_joined_and_measured():
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, [0.0, 9.0])
    table.insert(["bc-x-abc", "yz-x-xyz"], normal(2, 2))

    def function(text):
        key = tf.strings.join([tf.strings.substr(text, -2, 5), "x", text], "-")
        return table.lookup(key), tf.strings.length(tf.strings.substr(text, 1, 2))

    compiled = lower(function, ((None,), "string"), tables=[table])
    compiled.agrees(np.array(["abc", "é", "xyz"], object))
    with pytest.raises(InputError, match="no position -2"):
        compiled.interpret(np.array(["a"], object))
