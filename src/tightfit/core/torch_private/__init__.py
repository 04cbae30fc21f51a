"""Private torch APIs, by subject. A test of each fails if torch changes it."""
