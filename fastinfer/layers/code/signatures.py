"""The functions of TensorFlow and Keras that a file may name, with their parameters and defaults.

A key lists names. `name:operation` gives the entry in the table of operations, or in `compositions`, if
that has another name. A value lists the parameters, of which the last ones may be left out. Those
without a default are the operation's operands. A test compares every row with the real function.
"""

from __future__ import annotations


def _within(modules: str, names: str) -> str:
    """Each name in each module, where "." is the top one."""
    return " ".join(f"{module}.{name}".lstrip(".") for module in modules.split() for name in names.split())


_REDUCTION = "axis=None keepdims=False"
_OF_ONE = "abs cos exp round sign sin square tanh sigmoid"
_OF_TWO = "equal not_equal greater greater_equal less less_equal maximum minimum"
_TF_REDUCTIONS = "reduce_sum reduce_mean reduce_max reduce_min reduce_prod reduce_any reduce_all"
_TF_PAIRS = f"{_OF_TWO} add subtract multiply divide truediv pow logical_and logical_or"
_TF_PRODUCT = "a b transpose_a=False transpose_b=False adjoint_a=False adjoint_b=False"

TENSORFLOW = {
    _within(". math", f"{_OF_ONE} sqrt floor negative tan sinh cosh logical_not"): "x",
    _within(". math", "asin acos atan asinh acosh atanh"): "x",
    _within("math", "log log1p expm1 rsqrt ceil rint erf erfc lgamma reciprocal log_sigmoid"): "x",
    _within("math", "is_nan is_inf is_finite") + " nn.sigmoid nn.tanh": "x",
    _within(". math", _TF_PAIRS) + " realdiv": "x y",
    _within("math", "floordiv floormod mod divide_no_nan squared_difference logical_xor"): "x y",
    _within(". math", "atan2"): "y x",
    _within(". math", "scalar_mul"): "scalar x",
    _within(". math", "add_n"): "inputs",
    _within(". math", f"{_TF_REDUCTIONS} reduce_logsumexp"): f"input_tensor {_REDUCTION}",
    "math.reduce_std math.reduce_variance": f"input_tensor {_REDUCTION}",
    "math.count_nonzero": "input axis=None keepdims=None dtype='int64'",
    _within(". math", "argmax argmin"): "input axis=None output_type='int64'",
    _within(". math", "cumsum") + " math.cumprod": "x axis=0 exclusive=False reverse=False",
    _within("math nn", "top_k"): "input k=1 sorted=True",
    "sort argsort": "values axis=-1 direction='ASCENDING'",
    "nn.moments": "x axes shift=None keepdims=False",
    "norm linalg.norm": "tensor ord='euclidean' axis=None keepdims=None",
    "linalg.normalize": "tensor ord='euclidean' axis=None",
    _within("math nn linalg", "l2_normalize"): "x axis=None epsilon=1e-12",
    "clip_by_value": "t clip_value_min clip_value_max",
    "clip_by_norm": "t clip_norm axes=None",
    "where": "condition x=None y=None",
    # Products
    "matmul linalg.matmul": _TF_PRODUCT,
    "tensordot linalg.tensordot": "a b axes",
    "einsum linalg.einsum": "equation *inputs",
    "linalg.band_part": "input num_lower num_upper",
    "linalg.matrix_transpose": "a",
    "linalg.trace": "x",
    "linalg.diag_part": "input",
    # Making, arranging and picking
    "identity stop_gradient": "input",
    "shape size": "input out_type=None",
    "constant:constant": "value dtype=None shape=None",
    "convert_to_tensor:constant": "value dtype=None",
    "cast dtypes.cast": "x dtype",
    "zeros ones": "shape dtype='float32'",
    "zeros_like ones_like": "input dtype=None",
    "fill": "dims value",
    "range": "start limit=None delta=1 dtype=None",
    "concat": "values axis",
    "stack": "values axis=0",
    "unstack": "value num=None axis=0",
    "split": "value num_or_size_splits axis=0 num=None",
    "squeeze": "input axis=None",
    "expand_dims": "input axis",
    "reshape": "tensor shape",
    "broadcast_to": "input shape",
    "ensure_shape": "x shape",
    "reverse": "tensor axis",
    "roll": "input shift axis",
    "tile": "input multiples",
    "repeat": "input repeats axis=None",
    "transpose": "a perm=None",
    "pad": "tensor paddings mode='CONSTANT' constant_values=0",
    "slice": "input_ begin size",
    "strided_slice": "input_ begin end strides=None",
    "gather": "params indices validate_indices=None axis=None batch_dims=0",
    "gather_nd": "params indices",
    "one_hot": "indices depth on_value=None off_value=None axis=None dtype=None",
    # Neural networks
    _within("nn", "relu relu6 elu selu swish silu")
    + " "
    + _within("nn math", "softplus softsign"): "features",
    _within("nn math", "softmax log_softmax"): "logits axis=None",
    "nn.leaky_relu": "features alpha=0.2",
    "nn.gelu": "features approximate=False",
    "nn.bias_add": "value bias data_format=None",
    "nn.batch_normalization": "x mean variance offset scale variance_epsilon",
    "nn.local_response_normalization nn.lrn": "input depth_radius=5 bias=1 alpha=1 beta=0.5",
    "nn.max_pool nn.avg_pool": "input ksize strides padding data_format=None",
    "nn.max_pool1d nn.avg_pool1d": "input ksize strides padding data_format='NWC'",
    "nn.max_pool2d nn.avg_pool2d": "input ksize strides padding data_format='NHWC'",
    "nn.max_pool3d nn.avg_pool3d": "input ksize strides padding data_format='NDHWC'",
    "nn.pool": "input window_shape pooling_type strides=None padding='VALID' data_format=None dilations=None",
    "nn.conv1d": "input filters stride padding data_format='NWC' dilations=None",
    "nn.conv2d": "input filters strides padding data_format='NHWC' dilations=None",
    "nn.depthwise_conv2d": "input filter strides padding data_format=None dilations=None",
    "nn.depth_to_space nn.space_to_depth": "input block_size data_format='NHWC'",
    "space_to_batch space_to_batch_nd": "input block_shape paddings",
    "batch_to_space": "input block_shape crops",
    # Images
    "image.resize": "images size method='bilinear' preserve_aspect_ratio=False antialias=False",
    "image.resize_with_pad": "image target_height target_width method='bilinear' antialias=False",
    "image.resize_with_crop_or_pad": "image target_height target_width",
    _within("image", "crop_to_bounding_box pad_to_bounding_box"): (
        "image offset_height offset_width target_height target_width"
    ),
    "image.central_crop": "image central_fraction",
    "image.extract_patches": "images sizes strides rates padding",
    _within("image", "flip_left_right flip_up_down transpose per_image_standardization"): "image",
    "image.sobel_edges image.image_gradients": "image",
    _within("image", "rgb_to_grayscale grayscale_to_rgb rgb_to_hsv hsv_to_rgb total_variation"): "images",
    _within("image", "rgb_to_yuv yuv_to_rgb rgb_to_yiq yiq_to_rgb"): "images",
    "image.rot90": "image k=1",
    "image.convert_image_dtype": "image dtype saturate=False",
    "image.adjust_brightness image.adjust_hue": "image delta",
    "image.adjust_contrast": "images contrast_factor",
    "image.adjust_saturation": "image saturation_factor",
    "image.adjust_gamma": "image gamma=1 gain=1",
    # Signals
    "complex dtypes.complex": "real imag",
    "math.real math.imag math.angle": "input",
    "math.conj": "x",
    _within("signal", "fft ifft fft2d ifft2d"): "input",
    _within("signal", "rfft irfft rfft2d irfft2d"): "input_tensor fft_length=None",
    "signal.fftshift signal.ifftshift": "x axes=None",
    "signal.frame": "signal frame_length frame_step pad_end=False pad_value=0 axis=-1",
    "signal.overlap_and_add": "signal frame_step",
    "signal.stft": "signals frame_length frame_step fft_length=None window_fn='hann' pad_end=False",
    "signal.inverse_stft": "stfts frame_length frame_step fft_length=None window_fn='hann'",
    "signal.dct signal.idct": "input type=2 n=None axis=-1 norm=None",
    "signal.mfccs_from_log_mel_spectrograms": "log_mel_spectrograms",
}

# Those of TensorFlow 1, or `tf.compat.v1`, that TensorFlow 2 has dropped or changed.
TENSORFLOW_1 = {
    "log log1p expm1 rsqrt ceil rint erf reciprocal log_sigmoid is_nan is_inf is_finite": "x",
    "to_float:to_float to_int32:to_int32": "x",
    "floordiv floormod mod div_no_nan squared_difference logical_xor": "x y",
    _within(". math", f"{_TF_REDUCTIONS} reduce_logsumexp"): (
        "input_tensor axis=None keepdims=None name=None reduction_indices=None keep_dims=None"
    ),
    "count_nonzero math.count_nonzero": "input_tensor axis=None keepdims=None dtype='int64'",
    _within(". math", "argmax argmin"): "input axis=None name=None dimension=None output_type='int64'",
    "nn.moments": "x axes shift=None name=None keep_dims=None keepdims=None",
    "norm linalg.norm": "tensor ord='euclidean' axis=None keepdims=None name=None keep_dims=None",
    _within("math nn linalg", "l2_normalize"): "x axis=None epsilon=1e-12 name=None dim=None",
    _within("nn math", "softmax log_softmax"): "logits axis=None name=None dim=None",
    "where:where_by_rows": "condition x=None y=None",
    "matrix_band_part": "input num_lower num_upper",
    "matrix_transpose": "a",
    "shape size": "input name=None out_type=None",
    "zeros_like ones_like": "tensor dtype=None",
    "expand_dims": "input axis=None name=None dim=None",
    "pad": "tensor paddings mode='CONSTANT' name=None constant_values=0",
    "gather": "params indices validate_indices=None name=None axis=None batch_dims=0",
    "nn.max_pool nn.avg_pool nn.avg_pool2d": "value ksize strides padding data_format='NHWC'",
    "nn.conv1d": "value filters stride padding",
    "nn.conv2d": "input filter strides padding",
    "nn.depthwise_conv2d": "input filter strides padding",
    _within(". nn", "depth_to_space space_to_depth"): "input block_size name=None data_format='NHWC'",
    "space_to_batch:raw_ops.SpaceToBatch": "input paddings block_size",
    "batch_to_space": "input crops block_size",
    "image.resize image.resize_images": (
        "images size method=0 align_corners=False preserve_aspect_ratio=False"
    ),
    _within("image", "resize_bilinear resize_nearest_neighbor resize_bicubic"): (
        "images size align_corners=False name=None half_pixel_centers=False"
    ),
    "image.resize_area": "images size align_corners=False",
    "image.resize_image_with_crop_or_pad:tf.image.resize_with_crop_or_pad": (
        "image target_height target_width"
    ),
    "extract_image_patches image.extract_image_patches": "images ksizes strides rates padding",
    "real imag angle fft ifft fft2d ifft2d spectral.fft:fft spectral.ifft:ifft": "input",
    "spectral.rfft:tf.signal.rfft spectral.irfft:tf.signal.irfft": "input_tensor fft_length=None",
}
ONLY_IN_TENSORFLOW_2 = ("image.resize_with_pad", "nn.gelu", "nn.pool")

# What the backend module and keras.ops agree on. In a file of Keras 3, `K` may be either.
AGREED = {
    f"{_OF_ONE} log softplus softsign relu zeros_like ones_like": "x",
    f"{_OF_TWO} dot": "x y",
    "sum mean max min prod std var any all": f"x {_REDUCTION}",
    "stop_gradient": "variables",
    "cast": "x dtype",
    "clip": "x min_value max_value",
    "reshape": "x shape",
    "expand_dims squeeze cumsum softmax stack": "x axis",
    "concatenate": "tensors axis",
    "ndim:rank_of dtype:dtype_of": "x",
}
ONLY_IN_BACKEND = {
    "batch_flatten flatten:ravel int_shape:known_shape cast_to_floatx:to_floatx": "x",
    "epsilon:epsilon floatx:floatx image_data_format:image_data_format": "",
    "pow": "x a",
    "batch_dot:batch_dot": "x y axes=None",
    "l2_normalize:backend_l2_normalize": "x axis=None",
    "permute_dimensions:transpose": "x pattern",
    "repeat_elements:repeat": "x rep axis",
    "reverse": "x axes",
    "gather": "reference indices",
    "constant:backend_constant": "value dtype=None shape=None",
    "bias_add:backend_bias_add": "x bias data_format=None",
    "in_train_phase:in_train_phase": "x alt training=None",
    "temporal_padding:temporal_padding": "x padding=(1,1)",
    "spatial_2d_padding:spatial_padding": "x padding=((1,1),(1,1)) data_format=None",
    "spatial_3d_padding:spatial_padding": "x padding=((1,1),(1,1),(1,1)) data_format=None",
    "resize_images:resize_by_factors": "x height_factor width_factor data_format interpolation='nearest'",
    "pool2d:backend_pool": "x pool_size strides=(1,1) padding='valid' data_format=None pool_mode='max'",
    "pool3d:backend_pool": "x pool_size strides=(1,1,1) padding='valid' data_format=None pool_mode='max'",
}
BACKEND = {
    **AGREED,
    **ONLY_IN_BACKEND,
    "expand_dims argmax argmin softmax": "x axis=-1",
    "concatenate": "tensors axis=-1",
    "cumsum cumprod stack": "x axis=0",
    "mean:backend_mean": f"x {_REDUCTION}",
    "sqrt:backend_sqrt shape transpose hard_sigmoid": "x",
    "zeros_like ones_like": "x dtype=None",
    "elu": "x alpha=1.0",
    "relu:relu_by_alpha": "x alpha=0.0 max_value=None threshold=0.0",
    "tile": "x n",
    "repeat:repeat_vector": "x n",
    "one_hot": "indices num_classes",
    "arange:backend_arange": "start stop=None step=1 dtype='int32'",
    "switch:switch": "condition then_expression else_expression",
}

_OPS_WINDOW = "strides=1 padding='valid' data_format=None dilation_rate=1"
OPS = {
    f"{_OF_ONE} absolute log log1p log2 log10 exp2 expm1 sqrt rsqrt reciprocal floor ceil trunc erf": "x",
    "negative tan sinh cosh arcsin arccos arctan arcsinh arccosh arctanh logical_not copy ravel": "x",
    "isnan isinf isfinite shape:shape_as_tuple ndim:rank_of dtype:dtype_of": "x",
    "relu relu6 selu silu swish softplus softsign log_sigmoid hard_sigmoid hard_silu hard_swish": "x",
    "hard_tanh tanh_shrink sparse_plus sparse_sigmoid": "x",
    f"{_OF_TWO} add subtract multiply divide true_divide divide_no_nan floor_divide mod power": "x1 x2",
    "matmul dot arctan2 logaddexp logical_and logical_or logical_xor": "x1 x2",
    "sum mean max min amax amin prod std var any all argmax argmin logsumexp": f"x {_REDUCTION}",
    "cbrt deg2rad rad2deg erfc erfinv fabs lgamma sinc signbit isneginf isposinf fliplr flipud": "x",
    "copysign fmax fmin fmod heaviside hypot logaddexp2 inner outer": "x1 x2",
    "median ptp nanmax nanmin nanmean nansum nanprod nanstd nanvar": f"x {_REDUCTION}",
    "quantile percentile": "x q axis=None method='linear' keepdims=False",
    "average": "x axis=None weights=None",
    "isclose": "x1 x2 rtol=1e-05 atol=1e-08 equal_nan=False",
    "diff": "a n=1 axis=-1",
    "trace diagonal": "x offset=0 axis1=0 axis2=1",
    "arange": "start stop=None step=None dtype=None",
    "linspace": "start stop num=50 endpoint=True",
    "full": "shape fill_value dtype=None",
    "round": "x decimals=0",
    "stop_gradient": "variable",
    "cast saturate_cast": "x dtype",
    "convert_to_tensor:constant array:constant zeros_like ones_like": "x dtype=None",
    "zeros ones": "shape dtype=None",
    "full_like": "x fill_value dtype=None",
    "nan_to_num": "x nan=0.0 posinf=None neginf=None",
    "clip": "x x_min x_max",
    "where": "condition x1=None x2=None",
    "tensordot": "x1 x2 axes=2",
    "einsum": "subscripts *operands",
    "squeeze flip count_nonzero": "x axis=None",
    "cumsum cumprod": "x axis=None dtype=None",
    "sort argsort softmax log_softmax sparsemax glu": "x axis=-1",
    "top_k": "x k sorted=True",
    "moments": "x axes keepdims=False",
    "norm": "x ord=None axis=None keepdims=False",
    "normalize": "x axis=-1 order=2 epsilon=None",
    # Arranging and picking
    "reshape": "x newshape",
    "broadcast_to": "x shape",
    "expand_dims": "x axis",
    "concatenate": "xs axis=0",
    "hstack vstack dstack": "xs",
    "append": "x1 x2 axis=None",
    "rot90": "array k=1 axes=(0,1)",
    "stack": "x axis=0",
    "unstack": "x num=None axis=0",
    "split array_split": "x indices_or_sections axis=0",
    "transpose": "x axes=None",
    "swapaxes": "x axis1 axis2",
    "moveaxis": "x source destination",
    "tile": "x repeats",
    "repeat": "x repeats axis=None",
    "roll": "x shift axis=None",
    "pad": "x pad_width mode='constant' constant_values=None",
    "slice": "inputs start_indices shape",
    "take take_along_axis": "x indices axis=None",
    "one_hot": "x num_classes axis=-1 dtype=None",
    "tril triu": "x k=0",
    # Neural networks
    "elu celu": "x alpha=1.0",
    "leaky_relu": "x negative_slope=0.2",
    "gelu": "x approximate=True",
    "hard_shrink soft_shrink": "x threshold=0.5",
    "squareplus": "x b=4",
    "threshold": "x threshold default_value",
    "max_pool average_pool": "inputs pool_size strides=None padding='valid' data_format=None",
    "adaptive_max_pool adaptive_average_pool": "inputs output_size data_format=None",
    "conv depthwise_conv": f"inputs kernel {_OPS_WINDOW}",
    "depth_to_space space_to_depth": "x block_size data_format='channels_last'",
    "unfold": "x kernel_size dilation=1 padding=0 stride=1",
    "batch_normalization": "x mean variance axis offset=None scale=None epsilon=0.001",
    "rms_normalization": "x scale=None axis=-1 epsilon=None",
    "layer_normalization": "x gamma=None beta=None axis=-1 epsilon=None",
    "dot_product_attention": "query key value bias=None mask=None scale=None is_causal=False",
    # Images and signals
    "image.resize": (
        "images size interpolation='bilinear' antialias=False crop_to_aspect_ratio=False "
        "pad_to_aspect_ratio=False fill_mode='constant' fill_value=0.0 data_format=None"
    ),
    "image.extract_patches": "images size strides=None dilation_rate=1 padding='valid' data_format=None",
    _within("image", "rgb_to_grayscale rgb_to_hsv hsv_to_rgb sobel_edges"): "images data_format=None",
    "image.gaussian_blur": "images kernel_size=(3,3) sigma=(1.0,1.0) data_format=None",
    "image.crop_images": (
        "images top_cropping=None left_cropping=None bottom_cropping=None right_cropping=None "
        "target_height=None target_width=None data_format=None"
    ),
    "image.pad_images": (
        "images top_padding=None left_padding=None bottom_padding=None right_padding=None "
        "target_height=None target_width=None data_format=None"
    ),
    "fft fft2 ifft2 real imag": "x",
    "rfft irfft": "x fft_length=None",
    "extract_sequences": "x sequence_length sequence_stride",
    "stft": "x sequence_length sequence_stride fft_length window='hann' center=True",
    "istft": "x sequence_length sequence_stride fft_length length=None window='hann' center=True",
}

ACTIVATIONS = {
    "linear:identity exponential:exp sigmoid tanh selu softplus softsign swish mish hard_sigmoid": "x",
    "relu": "x",  # its second parameter has another name in each generation
    "softmax": "x axis=-1",
    "elu": "x alpha=1.0",
    "gelu": "x approximate=False",
}

_SCALED = "inception_resnet_v2 inception_v3 mobilenet mobilenet_v2 nasnet resnet_v2 xception"
_UNCHANGED = "convnext efficientnet efficientnet_v2 mobilenet_v3 regnet resnet_rs"  # their models scale
APPLICATIONS = {
    "imagenet_utils.preprocess_input:preprocess": "x data_format=None mode='caffe'",
    _within("resnet resnet50 vgg16 vgg19", "preprocess_input:preprocess_caffe"): "x data_format=None",
    _within(_SCALED, "preprocess_input:preprocess_tf"): "x data_format=None",
    "densenet.preprocess_input:preprocess_torch": "x data_format=None",
    _within(_UNCHANGED, "preprocess_input:preprocess_nothing"): "x data_format=None",
}
