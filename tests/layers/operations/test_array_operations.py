"""Operations on arrays: statistics, indexing, linear algebra, losses and special functions."""

import numpy as np
from operation_models import MATRIX, assert_row_matches, each_row
from reference import normal

EDGES = np.array([-1.0, 0.0, 0.5, 2.0], "float32")
PLACES = np.array([[0, 1], [2, 0], [0, 1]], "int32")
WARP = np.array([1, 1, 9, 1, 1, 9, 0.01, 0.01], "float32")
CORNERS = np.array([[0, 0], [5, 0], [0, 6], [5, 6]], "float32")
SEGMENTS = np.array([0, 2, 2, 0, 3, 3], "int32")


def _odd_values(o, t):
    """[batch, 4] with NaN, infinities and zeros of both signs."""
    return o.cast(t.i - 2, "float32") / o.cast(t.j // 2 - 1, "float32")


def _gaps(o, t):
    return o.where(t.x > 0.3, float("nan"), t.x)


def _definite(o, t):
    return o.matmul(t.square, o.transpose(t.square, (0, 2, 1))) + np.eye(3, dtype="float32")


BOTH = {
    "running": lambda o, t: [
        *(getattr(o, "math", o).cumprod(x, axis=1) for x in (t.x, t.v, t.i)),
        (t.i - 2) ** t.j,
    ],
    "linear_algebra": lambda o, t: [
        *(f(t.square) for f in (o.linalg.det, o.linalg.inv)),
        o.linalg.solve(t.square, t.square[..., :2] * 2 + 1),
        o.linalg.cholesky(_definite(o, t)),
    ],
}

KERAS_OPS = {
    "elementwise": lambda o, t: [
        *(f(t.x) for f in (o.fabs, o.cbrt, o.deg2rad, o.rad2deg, o.sinc, o.isreal, o.empty_like)),
        *(f(t.x, t.y) for f in (o.copysign, o.hypot, o.logaddexp2, o.fmod)),
        *(f(_odd_values(o, t)) for f in (o.isneginf, o.isposinf)),
        *(f(_odd_values(o, t), t.v[:, :4]) for f in (o.heaviside, o.hypot, o.fmax, o.fmin)),
        *(f(t.i - 3, t.j) for f in (o.ldexp, o.left_shift, o.right_shift, o.float_power, o.isclose)),
        *(f(o.trunc(t.x)) for f in (o.signbit, lambda x: o.argmax(x, -1), lambda x: o.argmin(x, -1))),
        o.fmod(t.i - 3, 2),
        o.isclose(t.x, t.y, 0.5, 0.1),
        o.allclose(t.x, t.x),
        o.select([t.x > 1, t.y > 0], [t.x, t.y], 7),
        o.saturate_cast(t.x * 200, "uint8"),
        o.saturate_cast(t.i * 99 - 200, "int8"),
        o.view(t.x * 1e-20, "int32"),
        o.log_softmax(t.x, None),
    ],
    "special": lambda o, t: [
        *(f(t.x * 3) for f in (o.erfc, o.lgamma, o.i0)),
        o.log(o.erfc(t.x + 4)),
        o.erfinv(o.sin(t.x) * 0.99),
    ],
    "statistics": lambda o, t: [
        *(f(t.x, axis=1) for f in (o.median, o.ptp, o.average)),
        *(
            o.percentile(t.x, 30, -1, method)
            for method in ("linear", "lower", "higher", "nearest", "midpoint")
        ),
        o.quantile(t.x, [0, 0.4, 1], (1, 2), keepdims=True),
        o.quantile(t.x, 0.3, -1, "lower"),
        o.percentile(t.i, 80, axis=1),
        o.average(t.v, 1, abs(MATRIX[:, 0])),
        o.max(t.x, 1, initial=0.5),
        o.trapezoid(t.x, dx=0.5, axis=1),
        o.diff(t.x, 2, 1),
        o.cov(t.v),
        o.corrcoef(t.v),
        o.in_top_k(t.i[:, 0], t.v, 2),
        o.multi_hot(t.i, 5),
        *(o.norm(t.v, order, 1) for order in (0, 3, -np.inf)),
        *(o.norm(t.square, order, (1, 2)) for order in (1, -1, np.inf)),
    ],
    "skipping_nan": lambda o, t: [
        *(f(_gaps(o, t), axis=1) for f in (o.nanmax, o.nanmin, o.nanmean, o.nansum, o.nanprod, o.nanstd)),
        *(f(_gaps(o, t), axis=1) for f in (o.nanvar, o.nanargmax, o.nanargmin, o.nancumsum, o.nancumprod)),
        *(f(_gaps(o, t), axis=1) for f in (o.nanmedian, o.median)),
        o.nanquantile(_gaps(o, t), [0.2, 0.9], 2),
        o.nanpercentile(_gaps(o, t), 40, 2),
    ],
    "joining": lambda o, t: [
        *(f([t.v, t.w]) for f in (o.vstack, o.dstack, o.column_stack)),
        *(f(t.x) for f in (o.fliplr, o.flipud)),
        o.append(t.v, t.w, 1),
        o.append(t.v, t.i),
        o.hsplit(t.v, 2),
        o.dsplit(t.x, [1, 4]),
        o.array_split(t.v, 4, 1),
        o.rearrange(t.image[0], "h (w p) c -> (p c) h w", p=2),
        o.meshgrid(t.v[0], t.w[0, :4]),
        o.full((2, 6), t.v[0]),
        o.linspace(t.v, t.w, 4, axis=1),
        o.linspace(t.v, t.w, 4, endpoint=False),
        o.logspace(t.v, t.w, 3),
        o.geomspace(abs(t.v), abs(t.w), 3),
        o.vander(t.v[0], 3),
        o.pad(t.v, [[0, 0], [1, 2]], constant_values=t.w[0, 0]),
    ],
    "positions": lambda o, t: [
        *(o.searchsorted(EDGES, o.round(t.x), side) for side in ("left", "right")),
        o.searchsorted(o.sort(t.v[0]), t.x),
        o.digitize(t.x, EDGES),
        o.histogram(t.wave[0], 4),
        o.isin(t.i, [1, 4]),
        o.unravel_index(t.i, (2, 3)),
        o.scatter(PLACES, t.v[0, :3], (3, 2)),
        *(
            o.scatter_update(t.square[0], PLACES, t.v[0, :3], how)
            for how in (None, "add", "max", "min", "mul")
        ),
        o.slice_update(t.v, (0, 2), t.w[:, :3]),
        o.slice_update(t.square[0], t.i[0, :2], t.square[1, :2, :1]),
        o.slice(t.image[0], [t.i[0, 0], 1, 0], (2, 3, 3)),
        *(f(o.transpose(t.v), SEGMENTS, 5) for f in (o.segment_sum, o.segment_min, o.segment_prod)),
        o.segment_max(o.transpose(t.v), SEGMENTS) > -9,
        o.segment_sum(o.transpose(_odd_values(o, t)), t.i[0] - 1, 5),
    ],
    "products": lambda o, t: [
        *(f(t.v, t.w) for f in (o.outer, o.inner, o.vdot, o.kron)),
        o.cross(t.v[:, :3], t.w[:, :3]),
        o.cross(t.v[:, :2], t.w[:, :2]),
        o.dot(t.v > 1, MATRIX > 0),
        o.cdist(t.x, t.y),
        *(o.correlate(t.v[0], t.w[0, :4], mode) for mode in ("valid", "same", "full")),
        o.correlate(t.v[0, :4], t.w[0], "same"),
        *(o.diagonal(t.x, k, 1, 2) for k in (-1, 0, 2)),
        o.trace(t.x, 1, 2, 1),
        o.diag(t.v[0], -1),
        o.diag(t.square[0], 1),
        o.diagflat(t.square[0], 1),
    ],
    "matrices": lambda o, t: [
        o.slogdet(t.square),
        o.logdet(t.square),
        o.solve(t.square, t.v[:, :3]),
        o.solve_triangular(_definite(o, t), t.square),
        o.cholesky_inverse(o.cholesky(_definite(o, t), upper=True), upper=True),
        *(o.linalg.matrix_power(_definite(o, t), n) for n in (0, 5, -2)),
    ],
    "normalizations": lambda o, t: [
        o.layer_normalization(t.x, MATRIX[:, 0], MATRIX[:, 1], epsilon=0.1),
        o.layer_normalization(t.image, MATRIX[:, 0], axis=2),
        o.rms_normalization(t.x, MATRIX[:, 0]),
        o.batch_normalization(t.image, MATRIX[:, 0], abs(MATRIX[:, 1]), 2, MATRIX[:, 2], MATRIX[:, 0]),
        o.normalize(t.x, order=3),
    ],
    "attention": lambda o, t: [
        o.dot_product_attention(t.image, t.image * 2, t.image + 1, is_causal=True),
        o.dot_product_attention(t.image, t.image[:, :, :2], t.image[:, :, 2:4], scale=2.0),
        o.dot_product_attention(t.image, t.image, t.image, normal(1, 6, 7, 7), normal(1, 1, 7, 7) > 1),
    ],
    "losses": lambda o, t: [
        *(o.binary_crossentropy(t.w > 0, y) for y in (o.sigmoid(t.v * 30), abs(t.v))),
        *(o.categorical_crossentropy(abs(t.w), y) for y in (o.softmax(t.v * 30), abs(t.v))),
        *(o.sparse_categorical_crossentropy(t.i[:, 0], y) for y in (o.softmax(t.v * 30), abs(t.v) / 4)),
        o.binary_crossentropy(t.w, t.v, from_logits=True),
        o.categorical_crossentropy(t.y, t.x, from_logits=True, axis=1),
        o.psnr(t.v, t.w, 2.0),
        o.image.ssim(t.image, t.image * t.image, filter_size=3),
    ],
    "warping": lambda o, t: [
        o.image.perspective_transform(t.image[0], CORNERS, o.reshape(t.wave[0, :8], (4, 2)) * 0.4 + CORNERS),
        *(
            o.image.scale_and_translate(
                t.image[0], (4, 9, 3), abs(t.v[0, :2]) + 0.3, t.w[0, :2], (0, 1), method
            )
            for method in ("linear", "cubic", "lanczos3")
        ),
        *(
            o.image.affine_transform(t.image, t.wave[:, :8] * WARP, method, mode, 0.5)
            for method in ("bilinear", "nearest")
            for mode in ("constant", "nearest", "reflect", "wrap")
        ),
        *(
            o.image.map_coordinates(t.image[0], t.square[0] * 4, order, mode, 0.5)
            for order in (0, 1)
            for mode in ("constant", "nearest", "reflect", "wrap", "mirror")
        ),
    ],
}

TENSORFLOW = {
    "elementwise": lambda o, t: [
        *(f(o.round(abs(t.x)), abs(t.y)) for f in (o.math.xlogy, o.math.xlog1py, o.math.xdivy)),
        *(f(t.i - 3, t.j + 1) for f in (o.truncatediv, o.truncatemod, o.compat.v1.div)),
        *(f(t.i - 3, t.j * 9) for f in (o.bitwise.left_shift, o.bitwise.right_shift)),
        *(f(t.x) for f in (o.nn.crelu, o.math.reciprocal_no_nan, o.nn.l2_loss)),
        o.math.multiply_no_nan(1 / o.round(t.x), o.round(t.x)),
        o.math.polyval([1.0, 2.0, 3.0], t.x),
        o.nn.silu(t.x, beta=2.0),
        o.saturate_cast(t.x * 200, o.uint8),
        o.bitcast(t.x, o.int32),
        o.debugging.check_numerics(t.x, "x"),
    ],
    "special": lambda o, t: [
        *(f(t.x * 3) for f in (o.math.erfc, o.math.lgamma)),
        *(f(o.sigmoid(t.x * 3)) for f in (o.math.erfinv, o.math.ndtri, o.math.digamma)),
        o.math.lbeta(abs(t.x)),
    ],
    "statistics": lambda o, t: [
        o.math.reduce_euclidean_norm(t.x, 1),
        o.math.cumprod(t.x, 1, exclusive=True, reverse=True),
        o.math.cumulative_logsumexp(t.x, 1),
        o.math.in_top_k(t.i[:, 0], t.v, 2),
        o.norm(t.x, 3, 1),
        o.linalg.normalize(t.x, 1, -1),
        o.clip_by_norm(t.x, 2.0, [2]),
        o.nn.batch_normalization(t.x, MATRIX[:, 0], abs(MATRIX[:, 1]), None, MATRIX[:, 2], 0.1),
        o.nn.moments(t.x, [1], keepdims=True),
    ],
    "ranges": lambda o, t: [
        o.range(o.cast(o.shape(t.x)[1], "float32")),
        o.range(0.5, o.cast(o.shape(t.v)[1], "float32"), 0.75),
        o.range(o.shape(t.x)[1], dtype="float32"),
        o.sequence_mask(t.i, 4),
        o.broadcast_dynamic_shape(o.shape(t.x), [1, 1, 1, 6]),
    ],
    "composites": lambda o, t: [
        o.linspace(t.v, t.w, 4, axis=1),
        o.eye(o.shape(t.x)[1], batch_shape=[2]),
        o.boolean_mask(t.x, np.array([1, 0, 0, 1, 1, 0], bool), axis=2),
        o.math.bincount(t.i, minlength=4, maxlength=4, axis=-1),
        o.searchsorted(o.sort(t.v), t.w, "right"),
        o.nn.weighted_moments(t.v, [1], abs(t.w)),
        o.nn.log_poisson_loss(t.v, t.w),
        t.keras.backend.binary_crossentropy(t.w, abs(t.v)),
        t.keras.backend.categorical_crossentropy(t.w, abs(t.v)),
        t.keras.backend.sparse_categorical_crossentropy(t.i[:, 0], t.v, from_logits=True),
        t.keras.backend.cast_to_floatx(t.i),
        o.math.zero_fraction(t.i),
        o.gather_nd(t.image, o.reshape(t.i, (-1, 2, 2)), batch_dims=1),
        t.v[:, t.i[0, 0]],
        o.image.psnr(t.image, t.image * t.image, 1.0),
        o.image.ssim(t.image, t.image * t.image, 1.0, filter_size=3),
        o.math.unsorted_segment_mean(o.transpose(t.v), SEGMENTS, 5),
    ],
    "positions": lambda o, t: [
        o.gather_nd(t.image[0], o.reshape(t.i, (-1, 2, 2))),
        o.reverse_sequence(t.x, t.i[:, 0], 1, 0),
        o.unravel_index(t.i[0], (2, 3)),
        o.scatter_nd(t.i[0, :, None], t.v[0, :4], [6]),
        *(
            f(t.square[0], PLACES, t.v[0, :3])
            for f in (o.tensor_scatter_nd_update, o.tensor_scatter_nd_sub, o.tensor_scatter_nd_max)
        ),
        o.math.unsorted_segment_sum(o.transpose(t.v), SEGMENTS, 5),
        o.math.segment_max(o.transpose(t.v), np.sort(SEGMENTS)),
        o.math.invert_permutation(o.argsort(t.v[0])),
        o.image.crop_and_resize(t.image, t.square[0, :, :1] * 0.1 + [0.1, 0.2, 0.9, 0.7], [1, 0, 1], (3, 4)),
    ],
    "matrices": lambda o, t: [
        *(f(t.square) for f in (o.linalg.trace, o.linalg.diag_part, o.linalg.diag, o.linalg.adjoint)),
        o.linalg.diag(t.v, k=-1, num_cols=7, padding_value=2.0),
        o.linalg.diag_part(t.x, k=1),
        o.linalg.set_diag(t.square, t.v[:, :2], k=-1),
        o.linalg.tensor_diag(t.v[0]),
        o.linalg.tensor_diag_part(t.square[0]),
        o.linalg.cross(t.v[:, :3], t.w[:, :3]),
        o.linalg.matvec(t.x, t.v),
        o.linalg.logdet(_definite(o, t)),
        o.linalg.triangular_solve(_definite(o, t), t.square, adjoint=True),
        o.linalg.cholesky_solve(_definite(o, t), t.square),
    ],
    "losses": lambda o, t: [
        o.nn.sigmoid_cross_entropy_with_logits(t.w, t.v),
        o.nn.weighted_cross_entropy_with_logits(t.w, t.v, 3.0),
        o.nn.softmax_cross_entropy_with_logits(o.nn.softmax(t.w), t.v),
        o.nn.sparse_softmax_cross_entropy_with_logits(t.i[:, 0], t.v),
    ],
}

# Each means something else than the function of the same name.
KERNELS = {
    "namesakes": lambda o, t: [
        *(f(x=t.i - 3, y=t.j + 1) for f in (o.raw_ops.Mod, o.raw_ops.Div)),
        *o.linalg.slogdet(t.square),
        o.raw_ops.Inv(x=t.square),
        o.raw_ops.Select(condition=t.v[:, 0] > 0, x=t.square, y=-t.square),
        o.raw_ops.Concat(concat_dim=1, values=[t.v, t.w]),
        o.raw_ops.Bucketize(input=t.x, boundaries=EDGES.tolist()),
    ]
}


@each_row(BOTH, KERAS_OPS, TENSORFLOW, KERNELS, not_as_kernels=["composites"])
def test_array_operations(spelling, row, compiled):
    assert_row_matches(spelling, row, compiled)
