"""The errors of `load`, in the words of the command line."""

import re

_FLAGS = {
    "in custom_objects": "with --custom-objects",
    "with signature=": "with --signature",
    " Choose the others with outputs=.": "",
}


def for_a_command(error: Exception) -> str:
    text, has_classes, _ = str(error).partition("\nPass each class ")
    text = text.partition("\nFor ")[0]  # a Python example follows
    text = re.sub(r", as in custom_objects=\{.*?\}", " in custom_objects", text)
    for words, flag in _FLAGS.items():
        text = text.replace(words, flag)
    return text + "\nName the Python code of such layers with --custom-objects" * bool(has_classes)
