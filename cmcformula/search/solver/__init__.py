"""Runs the tree kernels on open nodes, within a time limit and on parallel workers."""
