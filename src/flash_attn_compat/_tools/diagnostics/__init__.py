"""Tools for finding out whether, and where, attention goes wrong on a machine."""
