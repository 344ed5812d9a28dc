"""The benchmarks behind `gpupool bench`."""
