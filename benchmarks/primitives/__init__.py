"""The C library beside oneDNN."""
