"""Times fastinfer beside other engines. Private: it serves `fastinfer bench` and the project's benchmark.

case.py      a model file at one batch size, and the inputs that every engine gets
original.py  the model in the Keras or TensorFlow that saved it
convert.py   Keras's reference results, and the model in each peer's format
engines/     for each engine, the routes by which it can run a case
timing.py    the timed loops and their statistics
worker.py    what runs inside an engine's own process
process.py   starts, pauses and ends those processes
compare.py   joins the above: convert, check, then time in alternating rounds
table.py     the results as text
"""
