"""The command line, the diagnostics and the benchmarks."""
