"""WholeGraph's glue between torch and its core, of which wholestore needs none."""


def compile_cpp_extension() -> None:
    """There is nothing to compile: the core never calls back into Python."""
