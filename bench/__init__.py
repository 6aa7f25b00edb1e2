"""The project's benchmark: `python -m bench` measures, and `python -m bench.report` writes the page."""
