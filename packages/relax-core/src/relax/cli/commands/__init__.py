"""The subcommands, one to a file. A function's name, parameters and docstring make its command."""

from relax.cli.commands import bench, inspect, plugins, run

COMMANDS = (run.run, bench.bench, inspect.inspect, plugins.plugins)
