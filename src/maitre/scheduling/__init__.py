"""Who goes next: a state machine with no I/O and no clock."""
