"""The gateway and its control API."""
