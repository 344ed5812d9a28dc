"""The ways of running a workload: gpupool through each of its interfaces, and the libraries that it is timed beside."""
