"""Matrix products and other small ops for CPUs, with their C source."""
