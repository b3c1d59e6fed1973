"""`python -m workbench`, for a checkout that is not installed."""

from workbench.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
