"""Runs functions in child processes, which are killed on cancellation or when they exceed a memory or time limit.

Children are spawned, never forked, since the thread pools of polars and BLAS do not survive a fork.
"""
