"""Fuzz one reader, guided by coverage:  python tests/fuzz/run.py TARGET SECONDS

It needs atheris. It goes on after an exception, and prints each new kind with the input that test_fuzz.py
takes to repeat it. A crash or a hang ends it, and libFuzzer then prints the input.
"""

import os
import sys
import tempfile
import traceback

import atheris

os.environ["FASTINFER_CACHE_DIR"] = ""
with atheris.instrument_imports(
    include=[f"fastinfer.{x}" for x in ("formats", "layers", "serve", "scoring")]
):
    import targets


target, seconds = sys.argv[1:]
seen = set()


def try_one(data):
    try:
        targets.is_accepted(target, data)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = next((x for x in frames[::-1] if "/fastinfer/" in x.filename), frames[-1])
        if (kind := (type(error), place.filename, place.lineno)) not in seen:
            seen.add(kind)
            print(f"FINDING {data.hex()!r} {place.filename}:{place.lineno} {error!r:.200}", flush=True)


flags = [f"-max_total_time={seconds}", "-max_len=48", "-len_control=0", "-timeout=30", "-rss_limit_mb=3000"]
atheris.Setup([sys.argv[0], *flags, f"-artifact_prefix={tempfile.gettempdir()}/"], try_one)
atheris.Fuzz()
