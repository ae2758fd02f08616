"""The one graph that every format is read into, and the definitions of its ops."""
