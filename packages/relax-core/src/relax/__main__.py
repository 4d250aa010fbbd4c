"""`python -m relax` is the `relax` command."""

from relax.cli import main

if __name__ == "__main__":
    main()
