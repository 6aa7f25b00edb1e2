import inspect
import runpy
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "layers.md").read_text(encoding="utf-8")


def test_the_page_is_what_the_registry_gives():
    page = runpy.run_path(str(DOCS / "generate_layers.py"))["page"]
    assert page() == PAGE, "run python docs/generate_layers.py"


def test_the_page_names_every_layer_of_keras(keras):
    classes = [item for _, item in inspect.getmembers(keras.layers, inspect.isclass)]
    names = {each.__name__ for each in classes if issubclass(each, keras.layers.Layer)}
    assert len(names) > 100
    assert {name for name in names if f"`{name}`" not in PAGE} == set()
