"""`python -m archzoo` is the `archzoo` command."""

from archzoo.cli.main import main

if __name__ == "__main__":
    main()
