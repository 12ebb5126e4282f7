"""The layouts of keys and values within a call, and the `PrefixCache` that keeps them between calls."""
