"""The models that a server holds, and the requests that wait for them. It knows no protocol."""
