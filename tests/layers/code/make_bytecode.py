"""Writes bytecode.json:  python make_bytecode.py PYTHON...  with one interpreter of each version."""

import json
import subprocess
import sys
from pathlib import Path

# Each defines f. Those from "branch" on must be refused.
SOURCES = {
    "rescale": "f = lambda x: x / 127.5 - 1",
    "slices": "f = lambda x: x[:, ::-1][..., 1:3] * x[:, None, 0] + x[:][:, -2:]",
    "calls": (
        "f = lambda x: K.expand_dims(K.sum(x ** 2, axis=1), -1) + tf.math.reduce_max(x, 1, keepdims=True)"
    ),
    "lists": "f = lambda x: tf.reshape(K.concatenate([x, -x], axis=-1), [-1, 2, 4])",
    "compare": "f = lambda x: K.cast(~(x > 0.5) & (x <= 1e10), 'float32') * 4294967296",
    "statements": (
        "def f(x):\n    'A docstring.'\n    a, b = tf.split(x, 2, axis=1)\n    a, b = b, a\n    a *= 3\n"
        "    c = a\n    return K.sqrt(K.maximum(c - b, K.epsilon()))"
    ),
    "closure": "f = (lambda k: lambda x, y=2: x * k + y)(3)",
    "imports": (
        "def f(x):\n    import tensorflow as K\n    import tensorflow.keras\n    import numpy as np, math\n"
        "    import tf_keras.src.backend as tf\n    from keras import ops, activations as a\n"
        "    from tensorflow.math import reduce_sum as sum, log1p\n"
        "    y = K.nn.gelu(x) + 2 * ops.gelu(x) + tf.hard_sigmoid(x) + a.elu(x) + tensorflow.sin(x)\n"
        "    return y * np.sqrt(2.0) / math.pi + sum(log1p(abs(x)), 1, True)"
    ),
    "dicts": (
        "def f(x):\n    a, b, c = x, -x, 'k'\n    a, b, c = b, c, a\n"
        "    return {'p': a, 'q': c * 2}['q'] + {b: a}[b] * K.cast((a != 0) ^ (a == c), a.dtype)"
    ),
    "backslashes": (  # in an opcode, in Python 3.12's >=, in a float, and in the length of a string
        "def f(x):\n    '"
        + "-" * 92
        + "'\n    a, b = tf.split(x, 2, 1)\n    return K.cast(a >= b, 'float32') * 0.11"
    ),
    "branch": "f = lambda x: x if K else -x",
    "loop": "def f(x):\n    for i in (1, 2):\n        x = x + i\n    return x",
    "import": "def f(x):\n    import os\n    return x",
    "relative": "def f(x):\n    from . import tensorflow as tf\n    return tf.abs(x)",
    "comprehension": "f = lambda x: K.stack([x * i for i in (1, 2)])",
    "starred": "f = lambda x: K.maximum(*x)",
    "statement": "def f(x):\n    print(x)\n    return x",
    "store": "def f(x):\n    K.abs = x\n    return x",
    "handler": "def f(x):\n    try:\n        return x + 1\n    except Exception:\n        return x",
}
_DUMP = """
import base64, json, marshal, sys
def dumped(source):
    names = {}
    exec(source, names)
    f = names["f"]
    code = base64.b64encode(marshal.dumps(f.__code__)).decode()
    return [code, f.__defaults__, f.__closure__ and [cell.cell_contents for cell in f.__closure__]]
functions = {name: dumped(source) for name, source in json.load(sys.stdin).items()}
json.dump(["%d.%d" % sys.version_info[:2], functions], sys.stdout)
"""

if __name__ == "__main__":
    answers = (
        subprocess.check_output([x, "-c", _DUMP], input=json.dumps(SOURCES), text=True) for x in sys.argv[1:]
    )
    Path(__file__).with_name("bytecode.json").write_text(
        json.dumps(dict(map(json.loads, answers)), sort_keys=True)
    )
