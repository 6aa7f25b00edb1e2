"""`fastinfer predict` on images, against `load_img` and Keras; and classes by name."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from reference import assert_close, keras_result, randomize

from fastinfer.cli import main

Image = pytest.importorskip("PIL.Image")
keras = pytest.importorskip("keras")
layers = keras.layers

MODES = {"b.png": "RGB", "a.JPG": "RGB", "cats/c.png": "RGBA", "cats/é 1.png": "P", "d.jpeg": "CMYK"}
MODES |= {"e.png": "L", "f.png": "I;16", "g.gif": "P", "h.webp": "RGB"}
NAMES = sorted(f"photos/{name}" for name in MODES)


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos/cats").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for i, (name, mode) in enumerate(MODES.items()):
        image = Image.fromarray(rng.integers(0, 256, (6 + i, 20 - i, 4), "uint8"))
        (image.convert("L") if mode == "I;16" else image).convert(mode).save(f"photos/{name}")
    for other in ("._b.png", "notes.txt"):
        Path("photos", other).write_text("no image")
    Path("photos/cats/up").symlink_to("..")


def saved(shape, *stack, dtype="float32"):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *stack])
    model.save("model.keras")
    return model


@pytest.fixture
def predict(capsys):
    """The rows of the output, or else the line of the error."""

    def run(line):
        status = main(["predict", "model.keras", *line.split()])
        output, error = capsys.readouterr()
        assert bool(status) == bool(error) and not (error and output)
        return error or list(csv.reader(io.StringIO(output)))

    return run


def values(rows):
    return np.array([row[1:] for row in rows[1:]], "float32")


def loaded(**options):
    return [keras.utils.img_to_array(keras.utils.load_img(name, **options)) for name in NAMES]


def test_a_folder_agrees_with_load_img_and_keras(predict):
    stack = [layers.Rescaling(1 / 255), layers.Conv2D(2, 3), layers.Flatten(), layers.Dense(3, name="y")]
    model = saved((6, 8, 3), *stack)
    rows = predict("photos")
    assert [row[0] for row in rows] == ["file", *NAMES] and rows[0][1:] == ["y_0", "y_1", "y_2"]
    assert_close(values(rows), keras_result(model, np.stack(loaded(target_size=(6, 8)))))
    assert [row[0] for row in predict("photos/e.png photos/**/?.png photos/e.png")[1:]][:2] == NAMES[1:3]


@pytest.mark.parametrize(
    ("shape", "flags", "options"),
    [
        ((4, 5, 1), "", {"color_mode": "grayscale"}),
        ((4, 5), "--interpolation bilinear", {"color_mode": "grayscale", "interpolation": "bilinear"}),
        ((4, 5, 4), "--interpolation lanczos", {"color_mode": "rgba", "interpolation": "lanczos"}),
        ((3, 4, 5), "", {}),
        ((60,), "--image-size 4x5", {}),
        ((None, None, 3), "--image-size 4x5", {}),
    ],
)
def test_the_pixels_are_those_of_load_img(predict, shape, flags, options):
    saved(shape, layers.Identity())
    x = np.stack(loaded(target_size=(4, 5), **options))
    want = x.transpose(0, 3, 1, 2) if shape == (3, 4, 5) else x
    assert_close(values(predict(f"photos --scale 0-255 {flags}")), want.reshape(len(x), -1), 0)


def test_open_sizes_keep_each_images_own(predict):
    saved((None, None, 3), layers.GlobalAveragePooling2D())
    assert_close(values(predict("photos --scale 0-1")), np.stack([x.mean((0, 1)) / 255 for x in loaded()]))


@pytest.mark.parametrize("mode", ["tf", "caffe", "torch"])
def test_scales_are_those_of_preprocess_input(predict, mode):
    saved((4, 5, 3), layers.Flatten())
    want = keras.applications.imagenet_utils.preprocess_input(np.stack(loaded(target_size=(4, 5))), mode=mode)
    assert_close(values(predict(f"photos --scale {mode}")), want.reshape(len(NAMES), -1))


@pytest.mark.parametrize(
    ("start", "needs_flag"),
    [
        (lambda x: x, True),
        (lambda x: layers.Resizing(6, 6)(x), True),
        (lambda x: layers.Rescaling(2, -1)(x), True),
        (lambda x: layers.Normalization(mean=0.5, variance=0.05)(x), True),
        (lambda x: layers.Normalization(mean=120, variance=3600)(x), False),
        (lambda x: layers.Rescaling(1 / 255)(layers.Resizing(6, 6)(layers.RandomFlip()(x))), False),
        (lambda x: keras.applications.resnet.preprocess_input(x), False),
        (lambda x: x / 127.5 - 1, False),
    ],
)
def test_the_scale_must_be_named_unless_the_model_has_its_own(predict, start, needs_flag):
    x = keras.Input((4, 5, 3))
    keras.Model(x, layers.Rescaling(1e-3)(layers.Conv2D(1, 3)(start(x)))).save("model.keras")
    assert ("Pass --scale: 0-255; 0-1; tf" in predict("photos/b.png")) == needs_flag


def test_a_bad_image_is_named_and_leaves_no_output(predict):
    saved((4, 5, 3), layers.Flatten(), dtype="uint8")
    for number in range(40):
        Image.new("RGB", (2, 2)).save(f"photos/{number}.png")
    whole = Path("photos/b.png").read_bytes()
    for content in (whole[: len(whole) // 2], b""):
        Path("photos/z.png").write_bytes(content)
        assert "photos/z.png" in predict("photos") and "photos/z.png" in predict("photos -o out.csv")
    assert sorted(path.name for path in Path().iterdir()) == ["model.keras", "photos"]
    assert "no image in photos/*.bmp" in predict("photos/*.bmp")
    assert "--keep is for files of rows" in predict("photos --keep id")


PETS = ["cat", "=dog", "größe"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.txt", "\ufeff" + "\r\n".join(PETS) + "\r\n\r\n"),
        ("labels.txt", "0 cat\n2 größe\n1 =dog\n"),
        ("labels.json", json.dumps(PETS)),
        ("labels.json", json.dumps({"labels": PETS, "imageSize": 224})),
        ("labels.json", json.dumps({"größe": 2, "cat": 0, "=dog": 1})),
        ("labels.json", json.dumps({str(i): [f"n{i}", name] for i, name in enumerate(PETS)})),
    ],
)
def test_labels(predict, name, content):
    saved((3,), layers.Identity())
    Path(name).write_text(content, newline="")
    Path("rows.csv").write_text("label,a,b,c\nu,1,3,2\nv,5,4,5\n")
    assert predict(f"rows.csv --keep label --labels {name} --top 2") == [
        ["label", "label_1", "label_2", "score_1", "score_2"],
        ["u", "'=dog", "größe", "3.0", "2.0"],
        ["v", "cat", "größe", "5.0", "5.0"],
    ]


def test_one_sigmoid_stands_for_two_classes(predict):
    stack = [layers.Rescaling(1 / 255), layers.Flatten()]
    model = randomize(keras.Sequential([keras.Input((4, 5, 3)), *stack, layers.Dense(1, "sigmoid")]))
    model.save("model.keras")
    Path("labels").write_text("cat\ndog")
    y = keras_result(model, np.stack(loaded(target_size=(4, 5))))[:, 0]
    _, *rows = predict("photos --labels labels")
    assert [row[1] for row in rows] == ["dog" if x > 0.5 else "cat" for x in y]
    assert_close(np.float32([row[2] for row in rows]), np.maximum(y, 1 - y))
    Path("labels").write_text("cat\ndog\nbird")
    assert "3 labels, but the model has 2" in predict("photos --labels labels")
    saved((4, 5, 3), *stack, layers.Dense(1))
    assert "sigmoid" in predict("photos --top 1")
