"""The public Python API, for notebooks and scripts."""
