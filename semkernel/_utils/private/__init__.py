"""Every use of a library's private names, in a module for each library.

Where a release of torch or transformers lacks a name, each function takes a slower public route, or
gives the cautious answer that leads to one. tests/utils/test_private.py finds such a loss. Ray's
names keep it on loopback and have no substitute, so pyproject.toml bounds its version.
"""
