import numpy as np
from reference import assert_matches_keras, keras_result, normal, predictor, save
from side_by_side import side_by_side


def noisy_layers(keras):
    layers = keras.layers
    return [
        layers.Dropout(0.3),
        layers.Dropout(0.3, noise_shape=(None, 1, 50)),
        layers.SpatialDropout1D(0.3),
        layers.AlphaDropout(0.3),
        layers.GaussianDropout(0.3),
        layers.GaussianNoise(0.7),
    ]


def switched_on(keras, layers):
    return side_by_side(keras, (2, 50), [lambda x, layer=layer: layer(x, training=True) for layer in layers])


def test_identities(keras):
    layers = keras.layers
    others = [layers.Identity(), layers.ActivityRegularization(0.1, 0.2)]
    others.append(lambda x: layers.SpatialDropout2D(0.5)(layers.Reshape((2, 5, 10))(x)))
    assert_matches_keras(side_by_side(keras, (2, 50), [*noisy_layers(keras), *others]), normal(3, 2, 50))


def test_noise_that_was_saved_switched_on_has_the_distribution_of_keras(keras, tmp_path):
    def statistics(y):
        same_along_steps = np.mean(y[:, 0] == y[:, 1])
        return [y.mean(), y.std(), np.mean(y == 0), np.mean(y > 1), same_along_steps]

    model, x = switched_on(keras, noisy_layers(keras)), np.ones((2000, 2, 50), "float32")
    results = predictor(save(model, tmp_path, "keras"))(x)
    for ours, theirs in zip(results, keras_result(model, x), strict=True):
        np.testing.assert_allclose(statistics(ours), statistics(theirs), atol=0.02)  # six standard errors
    assert abs(np.corrcoef(results[0].ravel(), results[2].ravel())[0, 1]) < 0.02


def test_the_flag_of_a_nested_model_reaches_its_layers(keras, tmp_path):
    model = switched_on(keras, [keras.Sequential([keras.layers.Dropout(0.5)])])
    assert set(predictor(save(model, tmp_path, "keras"))(np.ones((4, 2, 50), "float32")).flat) == {0, 2}


def test_a_seed_repeats_the_noise_of_a_series_of_calls(keras3, tmp_path):
    path = save(switched_on(keras3, [keras3.layers.Dropout(0.5)]), tmp_path, "keras")

    def two_calls(**options):
        predict = predictor(path, **options)
        return [predict(np.ones((4, 2, 50), "float32")).tobytes() for _ in range(2)]

    assert two_calls(seed=1) == two_calls(seed=1)
    assert len({*two_calls(seed=1), *two_calls(seed=2), *two_calls(), *two_calls()}) == 8
