"""Time pretrained transformers on one core. It needs the `bench` and `hub` extras, and downloads 600 MB."""

import argparse
import os

from fastinfer.compare.process import environment, pinned


def main() -> None:
    parts = ["speed", "agreement", "opening", "decoding"]
    parser = argparse.ArgumentParser("python -m bench.transformers", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    chosen = parser.parse_args().parts
    os.environ.update(environment(1))  # before any engine starts its threads
    from bench import machine, store
    from bench.tables import Table
    from bench.transformers import decoding, encoding

    def show(header: list[str], words: int, rows: list[list[str]]) -> None:
        print(
            Table(header, "<" * words + ">" * (len(header) - words), rows).markdown(), end="\n\n", flush=True
        )

    store.keep_bytecode()
    print(machine.hardware()["CPU"], end="\n\n")
    if "speed" in chosen:
        header = [
            "Precision",
            "Tokens",
            "fastinfer",
            "ONNX Runtime",
            "OpenVINO",
            "LiteRT",
            "PyTorch",
            "Ratio",
        ]
        show(header, 1, list(encoding.speed(encoding.prepared())))
    if "agreement" in chosen:
        show(
            ["Form", "Same label", "Mean error of a logit"], 1, list(encoding.agreement(encoding.prepared()))
        )
    if "opening" in chosen:
        show(["Engine", "Seconds", "Peak MB"], 1, list(encoding.opening(encoding.prepared())))
    if "decoding" in chosen:
        header = ["Model", "Precision", "ms a token", "Of the bandwidth", "KerasHub's time over ours"]
        show(header, 2, list(decoding.tokens_a_second()))
        print(f"A stream is {decoding.gain_over_prefixes():.0f} times as fast as predicting each prefix.")


if __name__ == "__main__":
    with pinned(1):
        main()
