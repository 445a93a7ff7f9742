"""The `archzoo` command."""
