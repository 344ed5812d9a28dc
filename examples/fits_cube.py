"""Smooth and bin a 12-band FITS cube just as it is read: big-endian, memory-mapped, odd in size, with NaN holes.

    python examples/fits_cube.py FOLDER

Needs astropy and matplotlib. The cube is a simulated field of stars, which this script makes and saves in FOLDER.
"""

import argparse
from pathlib import Path

import numpy as np
from astropy.io import fits
from matplotlib import colormaps, pyplot
from numpy.typing import NDArray

import gpupool as gp

BANDS, HEIGHT, WIDTH = 12, 301, 403
SHOWN_BAND = 5


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    fits.writeto(folder / "cube.fits", simulated_cube(), overwrite=True)

    with fits.open(folder / "cube.fits", mode="denywrite", memmap=True) as file:
        cube = file[0].data
        describe("cube", cube)

        # A filter with no channel axis smooths each band separately. Holes are filled from the cells around them.
        blur = gaussian(*np.ogrid[-4:5, -4:5], width=1.5)
        blur /= blur.sum()
        border = {"padding": "same", "padding_mode": "reflect"}
        smooth = gp.conv2d(cube, blur, nan_policy="interpolate", layout="CHW", **border)
        describe("smoothed", smooth)

        # A filter with one plane for each band sums across them, which brings out stars too faint for any one.
        stacked = gp.conv2d(cube, np.stack([blur / BANDS] * BANDS), nan_policy="interpolate", layout="CHW", **border)
        describe("stacked", stacked)

        # Each bin is the mean of its valid cells. With ceil_mode, the odd rows and columns at the edge get bins too.
        binned = gp.avg_pool2d(cube, 4, ceil_mode=True, nan_policy="omit", layout="CHW")
        describe("binned", binned)

        fits.writeto(folder / "smoothed.fits", smooth, overwrite=True)
        fits.writeto(folder / "binned.fits", binned, overwrite=True)
        panels = {
            "one band, with holes in red": cube[SHOWN_BAND],
            'binned 4x4, nan_policy="omit"': binned[SHOWN_BAND],
            'smoothed, nan_policy="interpolate"': smooth[SHOWN_BAND],
            f"smoothed across all {BANDS} bands": stacked[0],
        }
        save_picture(folder / "fits-cube.png", panels)


def gaussian(down: NDArray, across: NDArray, width: float) -> NDArray:
    return np.exp(-(down**2) / (2 * width**2)) * np.exp(-(across**2) / (2 * width**2))


def simulated_cube() -> NDArray:
    """Stars of many colours and a galaxy, under noise. Each band has dead pixels, a dead column and a masked patch."""
    random = np.random.default_rng(12)
    down, across = np.ogrid[:HEIGHT, :WIDTH]
    wavelengths = np.linspace(-1, 1, BANDS)[:, None, None]
    cube = random.normal(0, 1, (BANDS, HEIGHT, WIDTH))
    cube += 3 * gaussian(down - 170, (across - 250 + 0.8 * (down - 170)) / 2, width=16)
    for _ in range(120):
        star = gaussian(down - random.uniform(0, HEIGHT), across - random.uniform(0, WIDTH), width=1.8)
        cube += random.lognormal(0.8, 1) * np.exp(random.normal(0, 0.5) * wavelengths) * star

    cube[random.random(cube.shape) < 0.005] = np.nan
    for band in cube:
        row, column, dead_column = random.integers(20, HEIGHT - 20, 3)
        band[:, dead_column : dead_column + 2] = np.nan
        band[np.hypot(down - row, across - column) < 12] = np.nan
    return cube.astype(np.float32)


def describe(name: str, array: NDArray) -> None:
    print(f"{name}: shape {array.shape}, dtype {array.dtype.str}, {np.isnan(array).sum()} missing")


def save_picture(path: Path, panels: dict[str, NDArray]) -> None:
    figure, grid = pyplot.subplots(2, 2, figsize=(7.6, 6.1), layout="constrained")
    for axes, (title, plane) in zip(grid.flat, panels.items(), strict=True):
        axes.imshow(plane, cmap=colormaps["gray"].with_extremes(bad="red"), vmin=-0.3, vmax=3, origin="lower")
        axes.set_title(title, size=10)
        axes.set_axis_off()
    figure.savefig(path, dpi=100)
    print(f"saved {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where to save the cube, the results and the picture")
    main(parser.parse_args().folder)
