"""Trains a small network with `gp.vjp`, on scikit-learn's 8x8 digits (E. Alpaydin and C. Kaynak, UCI repository).

pip install scikit-learn
python examples/digits.py
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gpupool as gp

EPOCHS, BATCH, RATE, MOMENTUM = 12, 32, 0.05, 0.9
# Each layer's weight shape and keywords. The last window covers its whole input, so that layer is a dense one.
LAYERS = [
    ((16, 1, 3, 3), {"padding": 1, "activation": "relu", "pool": gp.Pool("max", 2)}),
    ((32, 16, 3, 3), {"padding": 1, "activation": "relu", "pool": gp.Pool("avg", 2)}),
    ((10, 32, 2, 2), {}),
]


def initial_parameters(rng):
    return [
        [rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape).astype(np.float32), np.zeros(shape[0], np.float32)]
        for shape, _ in LAYERS
    ]


def gradients(parameters, images, labels):
    """Of the mean cross-entropy, for each layer's weight and bias."""
    x, pullbacks = gp.asarray(images), []
    for (weight, bias), (_, keywords) in zip(parameters, LAYERS, strict=True):
        x, pullback = gp.vjp(gp.conv2d, x, weight, bias, **keywords)
        pullbacks.append(pullback)
    scores = gp.asnumpy(x)
    chances = np.exp(scores - scores.max(1, keepdims=True))
    grad = chances / chances.sum(1, keepdims=True)
    grad[np.arange(len(labels)), labels] -= 1
    grad /= len(labels)
    found = []
    for pullback in reversed(pullbacks):
        grad, *of_parameters = pullback(grad)
        found.append(of_parameters)
    return found[::-1]


def predict(parameters, images):
    x = gp.asarray(images)
    for (weight, bias), (_, keywords) in zip(parameters, LAYERS, strict=True):
        x = gp.conv2d(x, weight, bias, **keywords)
    return gp.asnumpy(x)[..., 0, 0].argmax(1)


def main():
    digits, rng = load_digits(), np.random.default_rng(0)
    images = (digits.images[:, None] / 8 - 1).astype(np.float32)
    seen, held_out, seen_labels, held_out_labels = train_test_split(images, digits.target, random_state=0)
    parameters = initial_parameters(rng)
    velocities = [[np.zeros_like(parameter) for parameter in layer] for layer in parameters]
    for epoch in range(EPOCHS):
        for batch in np.array_split(rng.permutation(len(seen)), len(seen) // BATCH):
            found = gradients(parameters, seen[batch], seen_labels[batch])
            for layer in zip(parameters, velocities, found, strict=True):
                for parameter, velocity, gradient in zip(*layer, strict=True):
                    velocity[...] = MOMENTUM * velocity + gradient
                    parameter -= RATE * (1 - epoch / EPOCHS) * velocity
        accuracy = np.mean(predict(parameters, held_out) == held_out_labels)
        print(f"epoch {epoch + 1:2}: {accuracy:.1%} of {len(held_out)} held-out images")
    return accuracy


if __name__ == "__main__":
    main()
