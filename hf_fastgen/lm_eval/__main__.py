"""lm-eval's own command line, after this package has registered `hf-fastgen`."""

from lm_eval.__main__ import cli_evaluate

if __name__ == "__main__":
    cli_evaluate()
