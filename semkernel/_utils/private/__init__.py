"""Every use of a library's private names, in a module for each library.

pyproject.toml bounds these libraries' versions, and tests/utils/test_private.py checks the names.
"""
