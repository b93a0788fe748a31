"""Runs suites of benchmarks, each case in a process of its own.

Only `worker`, and the `runners` and `backends` that it loads, import a framework.
"""
