"""The operations that are refused, each with its reason."""

from fastinfer.layers.operations.table import refuse
from fastinfer.lowering import registry

refuse(
    """
    bincount nonzero unique unique_v2 unique_with_counts dynamic_partition setdiff1d ctc_decode
    raw_ops.Bincount raw_ops.DenseBincount raw_ops.NonMaxSuppressionV3 raw_ops.NonMaxSuppressionV4
    raw_ops.NonMaxSuppressionV5 tf.image.non_max_suppression tf.image.non_max_suppression_with_scores
    tf.image.non_max_suppression_overlaps
    """,
    because="the shape of its result depends on values",
)
refuse(
    """
    eig eigh eigvals eigvalsh expm logm lstsq lu lu_factor matrix_rank pinv qr sqrtm svd
    raw_ops.SelfAdjointEigV2 raw_ops.MatrixSolveLs
    """,
    because="it needs a matrix decomposition",
)
refuse(
    """
    dropout elastic_transform fractional_avg_pool fractional_max_pool tf.random.categorical tf.random.normal
    tf.random.shuffle tf.random.truncated_normal tf.random.uniform tf.keras.backend.random_normal
    tf.keras.backend.random_uniform tf.image.random_crop tf.image.random_flip_left_right raw_ops.Multinomial
    raw_ops.RandomShuffle raw_ops.RandomStandardNormal raw_ops.RandomUniform raw_ops.RandomUniformInt
    raw_ops.StatelessRandomNormalV2 raw_ops.StatelessRandomUniformV2 raw_ops.TruncatedNormal
    """,
    because="it draws random numbers, which would not be those of Keras",
)
refuse(
    """
    associative_scan case cond foldl foldr fori_loop jvp map numpy_function py_func py_function scan switch
    vectorized_map while_loop raw_ops.If raw_ops.StatelessIf raw_ops.StatelessWhile raw_ops.While
    """,
    because="it is control flow, or runs a function that the node does not hold",
)
refuse(
    """
    betainc ctc_loss gammainc gcd igamma igammac lcm polygamma zeta tf.image.combined_non_max_suppression
    tf.image.non_max_suppression_padded
    """,
    because="it takes a loop whose length depends on values",
)
refuse("argpartition approx_max_k approx_min_k approx_top_k", because="backends order its result differently")
refuse("nextafter", because="it makes floats from their bits")
refuse("raw_ops.ScatterUpdate raw_ops.ScatterNdUpdate raw_ops.Stack", because="it changes a variable")
refuse("raw_ops.Reverse", because="only TensorFlow before 1.0 wrote it")

registry.refuse(
    "ClassMethod", "InstanceMethod", "InstanceProperty", because="it is for ragged and sparse tensors alone"
)
