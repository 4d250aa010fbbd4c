import benchmarks  # noqa: F401  (turns off the telemetry of the runtimes that tests compare with)
