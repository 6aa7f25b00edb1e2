"""The members of a Keras model that have no meaning for a compiled one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from fastinfer.errors import UnsupportedError


def _refused(name: str, instead: str) -> Callable[..., NoReturn]:
    def method(self: object, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(f"a fastinfer model has no {name}(): {instead}")

    method.__doc__ = f"Not available: {instead}."
    return method


_TRAIN = "train in Keras, then call set_weights(keras_model.get_weights()) or load the saved file"
_EVALUATE = "compute the metric from predict(x), or evaluate in Keras"
_SAVE = "keep the file that it was loaded from, or pickle it"


class KerasOnly:
    """They are spelled out, since a `__getattr__` would slow down every `model.predict`."""

    fit = _refused("fit", _TRAIN)
    fit_generator = _refused("fit_generator", _TRAIN)
    train_on_batch = _refused("train_on_batch", _TRAIN)
    evaluate = _refused("evaluate", _EVALUATE)
    evaluate_generator = _refused("evaluate_generator", _EVALUATE)
    test_on_batch = _refused("test_on_batch", _EVALUATE)
    save = _refused("save", _SAVE)
    save_weights = _refused("save_weights", "use get_weights(), or pickle it")
    load_weights = _refused("load_weights", "use fastinfer.load(model_file, weights=weights_file)")
    predict_classes = _refused("predict_classes", "use predict(x).argmax(-1), or predict(x) > 0.5")
    predict_proba = _refused("predict_proba", "use predict(x)")
    predict_generator = _refused("predict_generator", "use predict(generator, steps=steps)")

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing: losses and optimizers play no part in inference."""

    def make_predict_function(self, force: bool = False) -> None:
        """Does nothing: loading has compiled the model."""
