"""Every use of a library's private names, in a module for each library.

tests/utils/test_private.py checks the names, and pyproject.toml bounds torch's and Ray's versions.
"""
