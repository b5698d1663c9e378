"""Opt-in ways into other people's code.

A child process runs `installation.start()` as it starts, and must not wait for torch. So that module,
and all that it imports, import only the standard library and each other at the top.
"""
