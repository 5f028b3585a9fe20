"""Real servers and a real model for the demo, the tests and the benchmarks. Not part of the package."""


class Unavailable(Exception):
    """A program or the model cannot be had on this machine. The message is one line, and says what to do."""
