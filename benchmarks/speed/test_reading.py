"""Reading a 512×512×600 CT series, against SimpleITK: pytest benchmarks/speed/test_reading.py"""

import tracemalloc

import numpy as np
import pytest

from benchmarks.common.dicom_series import write_series
from fastdiff.scans import read

SIDE, SLICES = 512, 600


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    directory = write_series(tmp_path_factory.mktemp("series"), SIDE, SLICES)
    yield directory
    for file in directory.iterdir():
        file.unlink()  # 300 MB, which pytest would keep for three runs


def read_with_fastdiff(directory):
    return read(directory).data.T


def read_with_simpleitk(directory):
    sitk = pytest.importorskip("SimpleITK")
    reader = sitk.ImageSeriesReader()
    reader.SetFileNames(reader.GetGDCMSeriesFileNames(str(directory)))
    return sitk.GetArrayFromImage(reader.Execute())


@pytest.mark.benchmark(group="read 512×512×600 DICOM")
@pytest.mark.parametrize("reader", [read_with_fastdiff, read_with_simpleitk])
def test_read_series(benchmark, series, reader):
    volume = benchmark.pedantic(reader, (series,), rounds=3, warmup_rounds=1)
    assert volume.shape == (SLICES, SIDE, SIDE)
    np.testing.assert_array_equal(volume[:, 0, 0] - volume[0, 0, 0], np.arange(SLICES))


def test_peak_memory_is_near_the_arrays_size(series):
    tracemalloc.start()
    volume = read_with_fastdiff(series)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(f"peak {peak / 2**20:.0f} MiB for an array of {volume.nbytes / 2**20:.0f} MiB")
    assert peak < 1.2 * volume.nbytes
