"""Operations on images and volumes."""

from operation_models import assert_row_matches, each_row
from reference import normal

FIRST = "channels_first"
KERNEL, DEPTHWISE, POINTWISE = normal(3, 2, 4, 5), normal(3, 3, 4, 2, seed=1), normal(1, 1, 8, 3, seed=2)
LINE, CUBE = normal(3, 6, 2, seed=3), normal(2, 3, 2, 2, 3, seed=4)
METHODS = ("bilinear", "nearest", "bicubic", "lanczos3", "lanczos5", "area", "gaussian", "mitchellcubic")
SIZES = ((11, 4), (1, 13))

KERAS_OPS = {
    "resize": lambda o, t: [
        *(o.image.resize(t.features, (7, 3), method) for method in METHODS[:5]),
        o.image.resize(t.image, (3, 4), antialias=True),
        o.image.resize(t.image, (4, 9), crop_to_aspect_ratio=True),
        o.image.resize(t.image, (4, 9), pad_to_aspect_ratio=True, fill_value=0.5),
        o.image.resize(t.image, (4, 9), data_format=FIRST),
        o.image.resize(t.pixels, (14, 12), "nearest"),
        o.image.resize(t.pixels, (14, 3)),
        o.image.resize(o.cast(t.image, "float64"), (5, 5)),
    ],
    "blocks": lambda o, t: [
        o.depth_to_space(t.features, 2),
        o.space_to_depth(t.image[:, 1:], 3),
        o.depth_to_space(t.image[:, :4], 2, FIRST),
        o.space_to_depth(t.image[..., :2], 2, FIRST),
        o.image.extract_patches(t.image, 3),
        o.image.extract_patches(t.features, (2, 3), 1, 2, "same"),
        o.image.extract_patches(t.image, 2, 1, data_format=FIRST),
        o.image.extract_patches(t.volume, (2, 2, 3), (1, 2, 1)),
        o.unfold(t.image, (2, 3), padding=1, stride=(2, 1)),
        o.fold(o.unfold(t.image, (2, 3), (2, 1), 1, (1, 2)), (6, 3), (2, 3), (2, 1), 1, (1, 2)),
        o.image.reconstruct_patches(
            o.image.extract_patches(t.image, 2, padding="same"), 2, (7, 6), padding="same"
        ),
        o.image.reconstruct_patches(o.image.extract_patches(t.image, 3, (2, 1)), 3, strides=(2, 1)),
    ],
    "pooling": lambda o, t: [
        *(f(t.features, (3, 2), 2, "same") for f in (o.max_pool, o.average_pool)),
        *(f(t.x, 2) for f in (o.max_pool, o.average_pool)),
        *(f(t.volume, 2, 1, data_format=FIRST) for f in (o.max_pool, o.average_pool)),
        *(f(t.image, (3, 2)) for f in (o.adaptive_max_pool, o.adaptive_average_pool)),
    ],
    "convolutions": lambda o, t: [
        o.conv(t.features, KERNEL, 2, "same"),
        o.conv(t.features, KERNEL, dilation_rate=2),
        o.conv(t.x, LINE),
        o.conv(t.volume, CUBE, (1, 2, 1), "same"),
        o.conv(t.image, o.reshape(t.v[0], (2, 1, 3, 1))),
        o.depthwise_conv(t.features, DEPTHWISE, 2, "same"),
        o.depthwise_conv(t.x, LINE, dilation_rate=2),
        o.separable_conv(t.features, DEPTHWISE, POINTWISE),
        o.conv_transpose(t.features, KERNEL.swapaxes(2, 3), 2, "same"),
        o.conv_transpose(t.features, KERNEL.swapaxes(2, 3), (2, 3), output_padding=1),
        o.conv_transpose(t.x, LINE.swapaxes(1, 2), 4),
    ],
    "colours": lambda o, t: [
        *(f(t.image) for f in (o.image.rgb_to_grayscale, o.image.rgb_to_hsv, o.image.hsv_to_rgb)),
        *(
            f(t.image[:, :3], FIRST)
            for f in (o.image.rgb_to_grayscale, o.image.rgb_to_hsv, o.image.hsv_to_rgb)
        ),
        o.image.rgb_to_grayscale(t.pixels),
    ],
    "borders_and_filters": lambda o, t: [
        o.image.pad_images(t.image, 1, 2, target_height=9, target_width=11),
        o.image.pad_images(t.image, 1, 2, 0, 3, data_format=FIRST),
        o.image.crop_images(t.image, 1, 2, target_height=3, target_width=2),
        o.image.crop_images(t.image, None, 1, 2, 1, target_height=3),
        o.image.sobel_edges(t.image),
        o.image.sobel_edges(t.image, FIRST),
        o.image.gaussian_blur(t.image, (3, 5), (0.7, 2.0)),
        *(o.rot90(t.image, k, (2, 1)) for k in (1, 2, -1)),
    ],
}

TENSORFLOW = {
    "resize": lambda o, t: [
        *(o.image.resize(t.features, (7, 3), method) for method in METHODS),
        *(o.image.resize(t.image, (3, 9), method, antialias=True) for method in METHODS),
        *(o.image.resize(t.pixels, (5, 9), method) for method in METHODS[:2]),
        o.image.resize(t.features, o.shape(t.features)[1:3] * 2),
        o.image.resize(t.features, o.cast(o.cast(o.shape(t.features)[1:3], "float32") * 1.5, "int32")),
        o.image.resize(t.features, o.cast(o.math.ceil(o.shape(t.features)[1:3] / 3), "int32")),
    ],
    "aspect_ratio": lambda o, t: [
        o.image.resize(t.image, (10, 20), preserve_aspect_ratio=True),
        o.image.resize_with_pad(t.image, 10, 20),
        o.image.resize_with_crop_or_pad(t.image, 4, 9),
        o.image.resize_with_crop_or_pad(t.features, 6, 7),
        o.image.central_crop(t.image, 0.6),
        o.compat.v1.image.resize_image_with_pad(t.image, 9, 12),
    ],
    "resize_by_corners": lambda o, t: [
        *(
            o.compat.v1.image.resize_images(t.features, size, method, align)
            for method in range(4)
            for align in (False, True)
            for size in SIZES
        ),
        o.compat.v1.image.resize_images(t.pixels, (7, 6)),
        o.compat.v1.image.resize_area(t.image, (3, 4), align_corners=True),
        o.compat.v1.image.resize_bilinear(t.image, (9, 4), half_pixel_centers=True),
        o.compat.v1.image.resize_bicubic(t.image, (9, 4), half_pixel_centers=True),
        o.compat.v1.image.resize_nearest_neighbor(t.image, (13, 11), True),
    ],
    "blocks": lambda o, t: [
        o.nn.depth_to_space(t.features, 2),
        o.nn.space_to_depth(t.image[:, 1:], 3),
        o.image.extract_patches(t.features, [1, 2, 3, 1], [1, 2, 1, 1], [1, 1, 2, 1], "SAME"),
        o.extract_volume_patches(t.volume, [1, 2, 2, 3, 1], [1, 1, 2, 1, 1], "VALID"),
        o.space_to_batch(t.image, [2, 3], [[1, 0], [0, 3]]),
        o.batch_to_space(o.space_to_batch(t.image, [2], [[1, 2]]) * 2, [2], [[0, 1]]),
    ],
    "pooling": lambda o, t: [
        *(f(t.features, (3, 2), 2, "SAME") for f in (o.nn.max_pool, o.nn.avg_pool, o.nn.max_pool2d)),
        *(f(t.x, 2, 1, "VALID") for f in (o.nn.max_pool1d, o.nn.avg_pool1d)),
        *(f(t.volume, 2, 2, "SAME") for f in (o.nn.max_pool3d, o.nn.avg_pool3d)),
        o.nn.max_pool(t.features, [1, 1, 1, 2], [1, 1, 1, 2], "VALID"),
        o.nn.max_pool(t.features, 3, 1, [[0, 0], [1, 2], [0, 1], [0, 0]]),
        o.nn.pool(t.features, [2, 2], "AVG"),
        o.nn.dilation2d(t.features, DEPTHWISE[..., 0], [1, 2, 1, 1], "SAME", "NHWC", [1, 1, 2, 1]),
        o.nn.erosion2d(t.features, DEPTHWISE[..., 0], [1, 1, 1, 1], "VALID", "NHWC", [1, 1, 1, 1]),
    ],
    "convolutions": lambda o, t: [
        o.nn.conv2d(t.features, KERNEL, 2, "SAME"),
        o.nn.conv2d(t.features, KERNEL, 1, [[0, 0], [1, 2], [0, 1], [0, 0]], dilations=2),
        o.nn.conv2d(t.features, KERNEL[:, :, :2, :4], 1, "VALID"),
        o.nn.conv1d(t.x, LINE, 2, "SAME"),
        o.nn.conv3d(t.volume, CUBE, [1, 1, 2, 1, 1], "SAME"),
        o.nn.convolution(t.features, KERNEL),
        o.nn.depthwise_conv2d(t.features, DEPTHWISE, [1, 2, 2, 1], "SAME"),
        o.nn.separable_conv2d(t.features, DEPTHWISE, POINTWISE, [1, 1, 1, 1], "VALID"),
        o.nn.conv2d_transpose(t.image, KERNEL[..., :3], [o.shape(t.image)[0], 13, 12, 4], 2),
        o.nn.conv2d_transpose(t.image, KERNEL[..., :3], [o.shape(t.image)[0], 16, 12, 4], 2, "VALID"),
    ],
    "dilated": lambda o, t: [
        o.nn.atrous_conv2d(t.image, KERNEL[:, :, :3], 2, "SAME"),
        o.nn.depthwise_conv2d(t.image, DEPTHWISE[:, :, :3], [1, 1, 1, 1], "SAME", dilations=[2, 2]),
    ],
    "colours": lambda o, t: [
        *(f(t.image) for f in (o.image.rgb_to_grayscale, o.image.rgb_to_hsv, o.image.hsv_to_rgb)),
        *(
            f(t.image)
            for f in (o.image.rgb_to_yiq, o.image.yiq_to_rgb, o.image.rgb_to_yuv, o.image.yuv_to_rgb)
        ),
        *(f(t.image, 0.3) for f in (o.image.adjust_brightness, o.image.adjust_contrast, o.image.adjust_hue)),
        *(f(t.image, 1.7) for f in (o.image.adjust_gamma, o.image.adjust_saturation)),
        o.image.grayscale_to_rgb(t.image[..., :1]),
        o.image.per_image_standardization(t.pixels),
        o.image.rgb_to_grayscale(t.pixels),
        o.image.adjust_brightness(t.pixels, 0.2),
        *(o.image.convert_image_dtype(t.pixels, dtype) for dtype in ("float32", "int16", "int8")),
        o.image.convert_image_dtype(t.image * 2, "uint8", saturate=True),
    ],
    "borders_and_filters": lambda o, t: [
        *(f(t.image) for f in (o.image.flip_left_right, o.image.flip_up_down, o.image.transpose)),
        o.image.pad_to_bounding_box(t.image, 1, 2, 9, 11),
        o.image.crop_to_bounding_box(t.image, 1, 2, 3, 2),
        o.image.sobel_edges(t.image),
        *o.image.image_gradients(t.image),
        o.image.total_variation(t.image),
    ],
    "branching": lambda o, t: [
        o.image.rot90(t.image, 3),
        o.image.central_crop(t.features, 0.5),
        o.nn.atrous_conv2d_transpose(t.image[:2], KERNEL[..., :3], [2, 7, 6, 4], 2, "SAME"),
    ],
    "normalizations": lambda o, t: [
        o.nn.local_response_normalization(t.features),
        o.nn.local_response_normalization(t.features, 1, 2.0, 0.3, 0.75),
        o.compat.v1.nn.fused_batch_norm(t.features, *abs(normal(4, 4)), is_training=False)[0],
    ],
}


# TensorFlow builds these from hundreds of kernels.
SLOW = ("kernels-aspect_ratio", "kernels-borders_and_filters", "kernels-colours")


@each_row(keras_ops=KERAS_OPS, tensorflow=TENSORFLOW, not_as_kernels=["branching"], slow=SLOW)
def test_image_operations(spelling, row, compiled):
    assert_row_matches(spelling, row, compiled)
