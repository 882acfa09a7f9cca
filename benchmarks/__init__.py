"""Benchmarks of hubscore through HTTP, the CLI and the library. Run with `make bench`."""
