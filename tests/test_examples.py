"""Runs the examples as a user would, and checks what they save."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name, folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, str(folder)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    pyplot.close("all")


def test_photograph(tmp_path, monkeypatch, capsys):
    run_example("photograph.py", tmp_path / "new", monkeypatch)
    assert "(512, 512, 3) -> feature maps (512, 512, 4) -> pooled (64, 64, 4)" in capsys.readouterr().out
    assert pyplot.imread(tmp_path / "new" / "photograph.png").std() > 0.2


def test_fits_cube_agrees_with_astropy_and_numpy(tmp_path, monkeypatch, capsys):
    pytest.importorskip("astropy")
    from astropy.convolution import Gaussian2DKernel, convolve
    from astropy.io import fits
    from astropy.utils.exceptions import AstropyUserWarning

    run_example("fits_cube.py", tmp_path, monkeypatch)
    assert "cube: shape (12, 301, 403), dtype >f4" in capsys.readouterr().out
    assert pyplot.imread(tmp_path / "fits-cube.png").std() > 0.2
    cube, smooth, binned = (fits.getdata(tmp_path / f"{name}.fits") for name in ("cube", "smoothed", "binned"))

    # The patch is wider than the filter, so its middle stays missing.
    reflected = np.pad(cube[5].astype(np.float64), 4, "reflect")
    with pytest.warns(AstropyUserWarning, match="NaN values detected"):
        expected = convolve(reflected, Gaussian2DKernel(1.5, x_size=9), nan_treatment="interpolate")
    np.testing.assert_allclose(smooth[5], expected[4:-4, 4:-4], rtol=1e-5, atol=1e-5)

    whole_bins = np.pad(cube, [(0, 0), (0, 3), (0, 1)], constant_values=np.nan).reshape(12, 76, 4, 101, 4)
    means = np.ma.masked_invalid(whole_bins).mean((2, 4)).filled(np.nan)
    np.testing.assert_allclose(binned, means, rtol=1e-5, atol=1e-6)
