"""What maitre keeps on disk."""
