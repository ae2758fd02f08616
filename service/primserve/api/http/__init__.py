"""HTTP: the plain routes and /v2."""
