"""Loads a model as the flags of a command describe it. The commands, the server and the benchmarks share it.

spec.py            the flags as plain data, and the model that they give
user_modules.py    imports the files and modules of --custom-objects
custom_objects.py  chooses which of their objects go to `load`
input_specs.py     the inputs of a model whose file declares none
messages.py        the errors of `load`, with flags in the place of its arguments
"""
