"""A stand-in for neuron_parallel_compile. Like it, it runs a command with one variable set."""

import os


def with_a_compiler(directory, *assignments):
    """Returns the variables that put it on the path."""
    (program := directory / "bin/neuron_parallel_compile").parent.mkdir()
    program.write_text(
        "#!/bin/sh\n"
        'if [ "$*" = "--command clear-locks" ]; then\n'
        '  exec find "$NEURON_COMPILE_CACHE_URL" -name "*.lock" -delete\n'
        "fi\n"
        f'NEURON_EXTRACT_GRAPHS_ONLY=1 {" ".join(assignments)} "$@" || exit 1\n'
    )
    program.chmod(0o755)
    return {"PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"}
