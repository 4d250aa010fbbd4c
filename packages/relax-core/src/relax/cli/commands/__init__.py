"""The subcommands, one to a file. A function's name, parameters and docstring make its command."""

from relax.cli.commands import bench, check, compile, export, inspect, passes, plugins, profile, run

COMMANDS = (
    run.run,
    bench.bench,
    profile.profile,
    check.check,
    compile.compile,
    export.export,
    inspect.inspect,
    passes.passes,
    plugins.plugins,
)
