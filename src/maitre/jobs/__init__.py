"""Calls that are stored, so that they outlive their client and a crash."""
