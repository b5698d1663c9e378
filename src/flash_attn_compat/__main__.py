import io
import sys

from ._tools.cli import main

# Paths and saved calls may hold letters that the console's encoding lacks.
if isinstance(sys.stdout, io.TextIOWrapper):
    sys.stdout.reconfigure(errors="backslashreplace")
sys.exit(main(sys.argv[1:]))
