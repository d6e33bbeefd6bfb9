"""The release. It has a module of its own, since the package itself names parts of every layer."""

__version__ = "0.1.0"
