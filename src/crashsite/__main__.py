"""`python -m crashsite`."""

from crashsite.cli import main

main()
