"""The planners of the weight gradient's kernels."""
