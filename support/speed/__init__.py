"""Going faster, and fitting in memory.

Each piece gives the plain code's result, by a test, and has its gain in docs/performance.md.
"""
