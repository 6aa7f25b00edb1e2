"""The outputs of the operations that have several, since a function's nodes refer to them by name."""

from __future__ import annotations

from typing import Any

# "name*attribute" is a list of results, as long as the attribute says or is.
_OUTPUTS = {
    "ApproxTopK TopK TopKV2": "values indices",
    "BlockLSTM BlockLSTMV2 LSTMBlockCell": "i cs f o ci co h",
    "BroadcastGradientArgs": "r0 r1",
    "CombinedNonMaxSuppression": "nmsed_boxes nmsed_scores nmsed_classes valid_detections",
    "CTCGreedyDecoder": "decoded_indices decoded_values decoded_shape log_probability",
    "CudnnRNN": "output output_h output_c reserve_space",
    "CudnnRNNV2 CudnnRNNV3": "output output_h output_c reserve_space host_reserved",
    "Eig SelfAdjointEigV2": "e v",
    "FusedBatchNorm FusedBatchNormV2": "y batch_mean batch_variance reserve_space_1 reserve_space_2",
    "FusedBatchNormV3": "y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3",
    "GRUBlockCell": "r u c h",
    "ListDiff": "out idx",
    "LogMatrixDeterminant": "sign log_abs_determinant",
    "LookupTableExport LookupTableExportV2": "keys values",
    "Lu": "lu p",
    "MaxPoolWithArgmax": "output argmax",
    "Merge RefMerge": "output value_index",
    "NonMaxSuppressionV4": "selected_indices valid_outputs",
    "NonMaxSuppressionV5": "selected_indices selected_scores valid_outputs",
    "ParseExample": """sparse_indices*Nsparse sparse_values*sparse_types sparse_shapes*Nsparse
        dense_values*Tdense""",
    "ParseExampleV2": """sparse_indices*num_sparse sparse_values*sparse_types sparse_shapes*num_sparse
        dense_values*Tdense ragged_values*ragged_value_types ragged_row_splits*ragged_split_types""",
    "Qr": "q r",
    "RaggedGather": "output_nested_splits*OUTPUT_RAGGED_RANK output_dense_values",
    "RaggedRange": "rt_nested_splits rt_dense_values",
    "RaggedTensorFromVariant": "output_nested_splits*output_ragged_rank output_dense_values",
    "RaggedTensorToSparse": "sparse_indices sparse_values sparse_dense_shape",
    "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits": "loss backprop",
    "SparseConcat SparseCross SparseCrossHashed SparseCrossV2 SparseSlice": """output_indices output_values
        output_shape""",
    "SparseFillEmptyRows": "output_indices output_values empty_row_indicator reverse_index_map",
    "SparseReorder": "output_indices output_values",
    "SparseReshape": "output_indices output_shape",
    "StatelessRandomGetKeyCounter": "key counter",
    "StatelessRandomGetKeyCounterAlg": "key counter alg",
    "StringNGrams": "ngrams ngrams_splits",
    "StringSplit StringSplitV2": "indices values shape",
    "Svd": "s u v",
    "Switch RefSwitch": "output_false output_true",
    "TensorArrayV3": "handle flow",
    "TensorArrayConcatV3": "value lengths",
    "TensorListConcat TensorListConcatV2": "tensor lengths",
    "TensorListPopBack": "output_handle tensor",
    "UnicodeDecode": "row_splits char_values",
    "UnicodeDecodeWithOffsets": "row_splits char_values char_to_byte_starts",
    "Unique UniqueV2": "y idx",
    "UniqueWithCounts UniqueWithCountsV2": "y idx count",
}
OUTPUTS = {op: outputs.split() for ops, outputs in _OUTPUTS.items() for op in ops.split()}


def first_position(op: str, attributes: dict[str, Any], output: str) -> int | None:
    """How many results of a node come before its `output`. None if it has no such output."""
    position = 0
    for entry in OUTPUTS.get(op, [output]):
        name, _, attribute = entry.partition("*")
        if name == output:
            return position
        length = attributes.get(attribute, 0) if attribute else 1
        position += length if isinstance(length, int) else len(length) if isinstance(length, list) else 0
    return None
