"""Subset jobs: select the size and the members of the best-scoring ensemble."""
