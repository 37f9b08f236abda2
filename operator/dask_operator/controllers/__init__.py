"""One controller a kind. Each is given a key, reads the present state and makes it right."""
