"""Which provider and model serve a call. No I/O."""
