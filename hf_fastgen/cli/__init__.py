"""`python -m hf_fastgen`, which runs a program under `install()`, or times a model with and without it.

`loading` serves the other commands too.
"""
