"""The entry point of `python -m zsl_cli`."""

from zsl_cli.main import main

main()
