"""The benchmark: it builds the native harness, runs it and reports."""
