"""The order in which a nested model's dict of outputs was flattened, which its caller's config counts in.

JSON keeps neither integer keys nor the type of an `OrderedDict`, and both decide that order. But Keras
lists a model's layers as it meets them on a walk from the flattened outputs, which gives it away.
"""

import re
from collections import OrderedDict
from typing import Any

from fastinfer.errors import UnsupportedError
from fastinfer.formats.architecture import Network
from fastinfer.formats.depths import layers_in_config_order
from fastinfer.formats.writer import Writer
from fastinfer.util.nest import flatten, map_dicts


def restore_output_order(network: Network, writer: Writer) -> None:
    """Makes `network.outputs` flatten as they did in the Keras that saved them."""
    as_text, as_numbers = network.outputs, map_dicts(_by_number, network.outputs)
    # Keras 2 sorts an OrderedDict too.
    as_written = map_dicts(OrderedDict, network.outputs) if writer.keeps_order_of_ordered_dicts else as_text
    if flatten(as_text) == flatten(as_numbers) == flatten(as_written):
        return
    fitting = [each for each in (as_text, as_numbers, as_written) if _fits_layers(each, network)]
    # Where a plain dict fits too, an OrderedDict is far the rarer, and Keras reads the file as a plain one.
    likely = [flatten(each) for each in fitting if each is not as_written or each is as_text]
    if not fitting or any(order != likely[0] for order in likely):
        if writer.takes_usual_reading:
            return
        raise UnsupportedError(
            f"The file does not show in which order {network} gave its dict of outputs, which depends on "
            "whether the keys were integers. Use from_keras on the live model, or let it return a list."
        )
    network.outputs = fitting[0]


def _by_number(outputs: dict[Any, Any]) -> dict[Any, Any]:
    if not all(re.fullmatch(r"-?\d{1,18}", str(key)) for key in outputs):
        return outputs
    return OrderedDict(sorted(outputs.items(), key=lambda item: int(item[0])))


def _fits_layers(outputs: Any, network: Network) -> bool:
    expected = layers_in_config_order(outputs)
    reached = set(expected)
    return expected == [layer for layer in network.layers if layer in reached]
