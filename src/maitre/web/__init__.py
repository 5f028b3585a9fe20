"""What the gateway and the hub share as web servers."""
