"""`python -m archzoo.harness` is the harness's own command, with our model known to it."""

from lm_eval.__main__ import cli_evaluate

if __name__ == "__main__":
    cli_evaluate()
