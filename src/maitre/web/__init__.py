"""What the pages of the gateway and the hub share."""
