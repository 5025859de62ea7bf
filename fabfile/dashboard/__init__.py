"""The live page: a web server on loopback, and a client of api/."""
