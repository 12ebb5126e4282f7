"""`python -m hf_fastgen.batch`, which answers a file of requests and can resume."""
