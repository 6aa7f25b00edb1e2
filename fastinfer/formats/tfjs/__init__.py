"""TensorFlow.js models: a model.json, and the shards of weights that it names."""

from fastinfer.formats.tfjs.graph_model import is_graph_model, read_graph_model
from fastinfer.formats.tfjs.layers_model import LayersModel, read_layers_model

__all__ = ["LayersModel", "is_graph_model", "read_graph_model", "read_layers_model"]
