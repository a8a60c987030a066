"""The branch-and-bound kernels. The entry point is `explore.explore_tree`."""
