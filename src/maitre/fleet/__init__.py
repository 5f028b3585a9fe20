"""Which commit each long-running process loaded, and moving them all to one that passed."""
