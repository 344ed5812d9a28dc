"""Run a stack of filters over a photograph, then pool each result.

    python examples/photograph.py FOLDER

Needs scikit-image, for the photograph, and matplotlib. The photograph shows the astronaut Eileen Collins. It is NASA's,
is in the public domain, and comes with scikit-image.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib import pyplot
from numpy.typing import NDArray
from skimage import data

import gpupool as gp

SOBEL = np.outer([1, 2, 1], [-1, 0, 1])
BLUR = np.outer([1, 2, 1], [1, 2, 1]) / 16
BRIGHTNESS = [0.3, 0.6, 0.1]
# Each filter is 3x3x3: a pattern in space, times a weight for each of red, green and blue.
FILTERS = {
    "vertical edges": np.multiply.outer(SOBEL, BRIGHTNESS),
    "horizontal edges": np.multiply.outer(SOBEL.T, BRIGHTNESS),
    "orange": np.multiply.outer(BLUR, [1, -1.2, -0.5]),
    "blue": np.multiply.outer(BLUR, [-0.5, -0.5, 1]),
}


def main(folder: Path) -> None:
    photograph = data.astronaut()
    # On a GPU where there is one. The uint8 pixels need no conversion, and the result is float32.
    image = gp.asarray(photograph)
    weight = np.stack(list(FILTERS.values()))

    maps = gp.conv2d(image, weight, padding="same", padding_mode="reflect", activation="relu", layout="HWC")
    pooled = gp.max_pool2d(maps, 8, layout="HWC")
    print(f"photograph {photograph.shape} -> feature maps {maps.shape} -> pooled {pooled.shape}")
    save_picture(folder / "photograph.png", photograph, gp.asnumpy(maps), gp.asnumpy(pooled))


def save_picture(path: Path, photograph: NDArray, maps: NDArray, pooled: NDArray) -> None:
    mosaic = [["photograph", *FILTERS], ["photograph", *(f"{name}, pooled" for name in FILTERS)]]
    figure, panels = pyplot.subplot_mosaic(
        mosaic, width_ratios=[2.2, 1, 1, 1, 1], figsize=(11, 4), layout="constrained"
    )
    panels["photograph"].imshow(photograph)
    for index, name in enumerate(FILTERS):
        brightest = np.percentile(pooled[..., index], 98)
        panels[name].imshow(maps[..., index], cmap="gray", vmax=brightest)
        panels[f"{name}, pooled"].imshow(pooled[..., index], cmap="gray", vmax=brightest)
    for name, panel in panels.items():
        panel.set_title("Eileen Collins (photograph: NASA)" if name == "photograph" else name, size=9)
        panel.set_axis_off()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
    print(f"saved {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where to save the picture")
    main(parser.parse_args().folder)
