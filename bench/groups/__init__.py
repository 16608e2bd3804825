"""One module for each group of figures. A new module here is found without being listed.

Its docstring's first line is the group's title, and it defines

    def measure(bench: Bench) -> Iterator[Figure]

which raises `Unavailable` if it cannot run on this machine.
"""
