"""Decoding a token at a time: against the memory's bandwidth, KerasHub's `generate`, and whole prefixes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import fastinfer
from bench.transformers import models
from bench.turns import side_by_side

_PROMPT, _TOKENS, _STEPS = [464, 14891, 1718, 262, 4512, 284, 262, 5417], 50, 300


def _inputs(ids: Any) -> dict[str, Any]:
    return {"token_ids": np.array([ids], "int32"), "padding_mask": np.ones((1, len(ids)), "int32")}


def greedy(model: fastinfer.Model) -> list[int]:
    stream, tokens, new = model.stream(), list(_PROMPT), _PROMPT
    for _ in range(_TOKENS):
        new = [int(stream.step(_inputs(new))[0, -1].argmax())]
        tokens += new
    return tokens


def _generate(model: Any) -> list[int]:
    padded = {key: np.pad(x, [(0, 0), (0, _TOKENS)]) for key, x in _inputs(_PROMPT).items()}
    padded["padding_mask"] = padded["padding_mask"].astype(bool)
    tokens: list[int] = np.asarray(model.generate(padded, stop_token_ids=None)["token_ids"])[0].tolist()
    return tokens


def tokens_a_second() -> Iterator[list[str]]:
    for name, model in (
        ("distilgpt2", models.distilgpt2()),
        ("Llama-style", models.llama(8, 768, 12, 32000)),
    ):
        model.compile(sampler="greedy", jit_compile=True)
        ours = {
            x: fastinfer.from_keras(model, threads=1, precision=x) for x in ("float32", "bfloat16", "int8")
        }
        assert greedy(ours["float32"]) == _generate(model)
        embedding = model.backbone.token_embedding
        unread = 0 if embedding.tie_weights else embedding.input_dim * embedding.output_dim
        memory = np.ones(model.count_params() - unread, "int32")  # as large as the weights that a step reads
        calls = [partial(greedy, x) for x in ours.values()]
        *times, theirs, reading = side_by_side(*calls, partial(_generate, model), memory.max, rounds=3)
        for precision, seconds, size in zip(ours, times, (1, 1 / 2, 1 / 4), strict=True):
            share = reading * size * _TOKENS / seconds
            yield [
                name,
                precision,
                f"{seconds / _TOKENS * 1e3:.1f}",
                f"{share:.0%}",
                f"{theirs / seconds:.1f}",
            ]


def gain_over_prefixes() -> float:
    model, ids = fastinfer.from_keras(models.llama(2, 128, 4, 256), threads=1), np.arange(_STEPS) % 256
    steps, prefixes = [_inputs([x]) for x in ids], [_inputs(ids[: i + 1]) for i in range(_STEPS)]
    streaming, predicting = side_by_side(
        lambda: list(map(model.stream().step, steps)), lambda: list(map(model.predict, prefixes))
    )
    return predicting / streaming
