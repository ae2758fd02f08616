"""Requests and replies, to and from tensors. Nothing here waits, or knows of a connection."""
