"""The Keras that saved a file, and the one table of what differs between its releases."""

from __future__ import annotations

from fastinfer.util.record import Record


class _Releases:
    """An attribute of `Writer` that is true in a range of releases."""

    def __init__(self, since: tuple[int, ...] = (0,), before: tuple[int, ...] = (99,)) -> None:
        self._since, self._before = since, before

    def __get__(self, writer: Writer, owner: type) -> bool:
        return self._since <= writer.version < self._before


class Writer(Record):
    """The Keras that saved a file. Code asks it for a fact by name, and compares no versions itself."""

    version: tuple[int, int, int]  # as recorded, or else the latest that the file's spelling allows
    backend: str | None = None  # "tensorflow", "theano", ...
    standalone: bool = False  # multi-backend Keras 1 or 2, as opposed to tf.keras, tf-keras and Keras 3
    rivals: tuple[Writer, ...] = ()  # the other releases that may have written a file that records none
    # For a pickle of format 1 or 2. Where its config is ambiguous, it keeps the reading it was made with.
    takes_usual_reading: bool = False

    # Files
    has_keras_1_layouts = _Releases(before=(2, 0))
    lists_weights_layer_by_layer = _Releases(since=(3, 0))
    numbers_every_layer = _Releases(since=(3, 0))
    keeps_order_of_ordered_dicts = _Releases(since=(3, 0))
    saves_constants_without_dtype = _Releases(before=(3, 0))
    saves_modules_of_functions = _Releases(since=(3, 0))
    saves_bytecode_intact = _Releases(since=(3, 16))
    hdf5_lacks_idf_weights = _Releases(since=(3, 0))
    policy_maps_match_whole_paths = _Releases(since=(3, 12))
    prefers_own_activations = _Releases(since=(3, 0))

    # Backends
    may_run_on_tensorflow_2 = _Releases(since=(2, 2, 4))
    surely_runs_on_tensorflow_2 = _Releases(since=(2, 3, 0))
    has_any_backend = _Releases(since=(3, 0))
    has_keras_ops = _Releases(since=(3, 0))  # whose rules are NumPy's; before, operations are TensorFlow's

    # Calls
    predict_overrides_training = _Releases(since=(3, 0), before=(3, 16))
    training_outlasts_its_call = _Releases(since=(3, 16))  # it holds for all layers that run later
    time_distributed_calls_each_step = _Releases(since=(3, 0))  # before, all steps made one batch
    casts_floats_to_any_dtype = _Releases(since=(3, 0))
    sequential_checks_input_shape = _Releases(before=(3, 0))

    # Masks
    mask_none_turns_mask_off = _Releases(before=(3, 0))
    passes_implicit_mask = _Releases(since=(3, 0), before=(3, 11))  # even where one is given by hand
    preprocessing_passes_masks = _Releases(since=(3, 0))
    merges_need_one_valid_input = _Releases(since=(3, 0))  # before, a step had to be valid in all
    merges_overlook_masks = _Releases(since=(3, 0), before=(3, 4))  # they look on the list itself
    bidirectional_may_skip_zeroing = _Releases(before=(2, 4))  # of masked steps, as in TensorFlow 2.1
    initial_state_hides_mask = _Releases(since=(3, 0))
    recurrent_layers_drop_masks = _Releases(since=(3, 16))
    time_distributed_ignores_inner_mask = _Releases(since=(3, 0))
    conv_lstm_ignores_zero_output_for_mask = _Releases(before=(3, 0))
    global_average_weighs_by_mask = _Releases(before=(3, 15))
    group_normalization_weighs_by_mask = _Releases(before=(3, 0))
    rounds_mask_value = _Releases(since=(3, 0))
    softmax_zeroes_masked_results = _Releases(since=(3, 10))
    softmax_replaces_masked_logits = _Releases(since=(3, 13))
    attention_takes_implicit_masks = _Releases(since=(2, 10))
    attention_aligns_masks_from_the_end = _Releases(since=(3, 0))
    attention_has_fused_shortcut = _Releases(since=(3, 7))
    attention_strips_masks = _Releases(since=(3, 8))
    attention_zeroes_masked_weights = _Releases(since=(3, 16))

    # Single layers
    multiply_uses_operator = _Releases(before=(3, 0))
    dot_takes_any_rank = _Releases(since=(2, 2, 5))
    dot_normalizes_with_epsilon = _Releases(since=(3, 0))
    solarization_acts_in_predict = _Releases(before=(3, 8))
    one_hot_keeps_unit_axis = _Releases(since=(3, 0), before=(3, 4))
    category_encoding_checks_range = _Releases(before=(3, 0))
    encodings_use_declared_dtype = _Releases(since=(3, 0))
    discretization_gives_int32 = _Releases(since=(3, 12))
    normalizations_keep_integers = _Releases(since=(3, 0))  # GroupNormalization and SpectralNormalization
    one_hot_drops_unit_axis_twice = _Releases(since=(3, 4))
    global_average_casts_integers = _Releases(since=(3, 0))
    hard_sigmoid_has_slope_of_a_fifth = _Releases(before=(3, 0))
    sparsemax_sums_twice = _Releases(before=(3, 16))
    lookups_count_in_int64 = _Releases(since=(3, 0))
    freezing_fixes_batch_statistics = _Releases(since=(2, 4))
    rounds_given_statistics = _Releases(since=(3, 0))
    aligns_statistics_with_input = _Releases(since=(3, 8), before=(3, 14))
    rescaling_reads_data_format = _Releases(since=(3, 0))
    layer_normalization_keeps_integers = _Releases(since=(3, 11))
    unit_normalization_bounds_the_norm = _Releases(since=(3, 6))
    upsampling_keeps_dtype = _Releases(since=(3, 0))
    random_crop_resizes_first = _Releases(before=(2, 7))
    random_crop_ignores_aspect_ratio = _Releases(since=(3, 6))
    random_crop_does_nothing = _Releases(since=(3, 8))
    gates_share_dropout = _Releases(since=(3, 0), before=(3, 8))
    embedding_wraps_negative_ids = _Releases(since=(3, 3))

    # Operations
    promotion_stops_at_int32 = _Releases(since=(3, 16))
    int64_promotes_to_float64 = _Releases(since=(3, 16))
    floor_divide_is_exact = _Releases(since=(3, 16))
    einsum_renames_letters = _Releases(since=(3, 1))
    quantile_ignores_method = _Releases(before=(3, 17))
    resize_keeps_dtype = _Releases(since=(3, 6))
    gaussian_blur_has_settled_axes = _Releases(since=(3, 16))
    argmax_orders_signed_zeros = _Releases(since=(3, 9))
    erfinv_clips = _Releases(since=(3, 16))

    @property
    def generation(self) -> int:
        return self.version[0]

    @property
    def is_tf_keras(self) -> bool:
        return self.generation == 2 and not self.standalone

    @property
    def masked_steps_show_initial_state(self) -> bool:
        return self.version < ((2, 2, 5) if self.standalone else (2, 2, 4))

    @property
    def surely_runs_on_tensorflow_1(self) -> bool:
        """Multi-backend Keras 2.3 ran on both, and "2.2.4-tf" lasted from TensorFlow 1.13 to 2.1."""
        return self.version < ((2, 3, 0) if self.standalone else (2, 2, 4))

    def __str__(self) -> str:
        return ".".join(map(str, self.version)) + "-tf" * (self.is_tf_keras and self.version < (2, 4))


# Whose rules a bare function follows, if it is not of the Keras that saved the file.
TENSORFLOW, KERAS_3 = Writer((2, 16, 0)), Writer((3, 16, 0))
