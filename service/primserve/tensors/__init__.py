"""JSON and NumPy files, to arrays and back. The command line and the server share it."""
