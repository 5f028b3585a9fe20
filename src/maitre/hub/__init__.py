"""The organisation's server: spend, caps and the model catalog."""
