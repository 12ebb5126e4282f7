"""`python -m hf_fastgen.serve`, which answers OpenAI's API from one `Scheduler`."""
