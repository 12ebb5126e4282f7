"""Runs jobs. A `Scheduler` steps one thread's jobs, and an `Engine` joins the passes that they ask for."""
