"""What the end-to-end checks share. Standard library only."""
