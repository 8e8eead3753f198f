"""The Python API. It gives each object a name, and then does what the command does with those names."""
