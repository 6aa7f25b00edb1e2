"""Opens a case's model in real Keras, and rebuilds a Keras 3 model in tf-keras."""

import inspect
from typing import Any

from fastinfer.compare.case import Case, Declined
from fastinfer.formats import Call, Layer, Network, Source, open_model
from fastinfer.util.nest import flatten, map_structure


def load_keras(case: Case, package: str | None = None) -> Any:
    """Loads the model with `package`, by default the Keras of the generation that saved it."""
    if case.original.objection:
        raise Declined(case.original.objection)
    return case.original.load(package or ("keras" if case.generation == 3 else "tf_keras"))


def load_tf_keras(case: Case) -> Any:
    """Loads the model in tf-keras, the only Keras whose LSTM and GRU the converters fuse."""
    import tf_keras

    original = load_keras(case)
    if case.generation < 3:
        return original
    with open_model(case.model, case.original.spec.weights) as saved:
        network = saved.network
    twins = {layer: _in_tf_keras(layer) for layer in network.layers if layer.class_name != "InputLayer"}
    results: dict[Call, list[Any]] = {}

    def resolve(item: Any) -> Any:
        return results[item.call][item.index or 0] if isinstance(item, Source) else item

    for call in network.calls:
        if call.layer in twins:
            args, kwargs = map_structure(resolve, (call.args, call.kwargs))
            given = {key: value for key, value in kwargs.items() if value is not None}
            results[call] = flatten(twins[call.layer](*args, **given))
        else:
            config = call.layer.config
            results[call] = [tf_keras.Input(batch_shape=config["batch_shape"], dtype=config["dtype"])]
    for layer, twin in twins.items():
        twin.set_weights(original.get_layer(layer.name).get_weights())
    return tf_keras.Model(*map_structure(resolve, (network.inputs, network.outputs)))


def _in_tf_keras(layer: Layer) -> Any:
    """Rebuilds a layer in tf-keras. A setting that gets lost shows when the results are checked."""
    import tf_keras

    twin_class = getattr(tf_keras.layers, layer.class_name, None)
    if twin_class is None or layer.is_operation or isinstance(layer, Network):
        raise Declined(f"{layer} cannot be rebuilt in tf-keras")
    known = inspect.signature(twin_class.__init__).parameters
    training_only = ("_initializer", "_regularizer", "_constraint")
    settings = {k: v for k, v in layer.config.items() if k in known and not k.endswith(training_only)}
    settings.pop("dtype", None)
    if layer.class_name == "Bidirectional":
        settings["layer"] = _in_tf_keras(layer.children()[0])
    return twin_class(**{**settings, "name": layer.name})
