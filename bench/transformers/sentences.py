"""Short film reviews, put together from parts, on which two forms of a classifier can be compared."""

import random

_OPENINGS = (
    "",
    "Honestly, ",
    "For all its ambition, ",
    "After a slow first hour, ",
    "My sister says that ",
    "In the end ",
)
_SUBJECTS = (
    "the film",
    "this sequel",
    "the script",
    "the lead actor",
    "the last act",
    "the score",
    "every scene",
)
_VERDICTS = (
    "is a joy from start to finish", "never finds its feet", "is better than it has any right to be",
    "left me cold", "is neither good nor bad", "runs for about two hours", "is not without charm",
    "tries hard and mostly fails", "stayed with me for days", "is loud, long and oddly touching",
    "could have been worse", "wastes a fine idea", "is set in a small town by the sea", "does its job",
)  # fmt: skip
_ENDINGS = (
    ".",
    "!",
    ", but the ending is a mess.",
    ", and the photography is lovely.",
    ", I suppose.",
    " at times.",
)


def reviews(count: int) -> list[str]:
    choose = random.Random(0).choice
    return [
        f"{choose(_OPENINGS)}{choose(_SUBJECTS)} {choose(_VERDICTS)}{choose(_ENDINGS)}".capitalize()
        for _ in range(count)
    ]
