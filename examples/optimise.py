"""Change a handwritten 7 as little as it takes for the model to read a 9. Needs scipy."""

from pathlib import Path

import numpy as np
from scipy.optimize import minimize

import fastinfer

HERE = Path(__file__).parent
WANTED, MARGIN = 9, 0.5

model = fastinfer.load(HERE / "digits.keras", precision="float64")  # optimisers like smooth numbers
jacobian = model.jacobian()
seven = np.loadtxt(HERE / "digits.csv", delimiter=",")[0, 1:]
others = np.arange(10) != WANTED


def leads(pixels):
    """For each other digit, how much likelier the wanted one is than the margin asks, as a logarithm."""
    logs = np.log(model.predict(pixels[None])[0])
    return logs[WANTED] - logs[others] - MARGIN


def slopes_of_leads(pixels):
    (y,), (j,) = jacobian.predict(pixels[None])  # j[digit, pixel]
    of_logs = j / y[:, None]
    return of_logs[WANTED] - of_logs[others]


found = minimize(
    lambda pixels: (np.mean((pixels - seven) ** 2), (pixels - seven) / 32),
    seven,
    jac=True,
    method="SLSQP",
    bounds=[(0, 16)] * 64,
    constraints={"type": "ineq", "fun": leads, "jac": slopes_of_leads},
)
before, after = model.predict(np.stack([seven, found.x])).argmax(axis=1)
print(f"from {before} to {after}, changing the pixels by {np.sqrt(found.fun):.1f} of 16 (root mean square)")
