"""Decides, before decoding starts, which fast paths a call takes. Each closed path has a `Reason`."""
