"""How jobs come in, are changed and end."""
