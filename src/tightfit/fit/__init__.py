"""`fit`: follows a loop that it does not run, and holds all of its memory to a budget."""
