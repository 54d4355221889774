"""How attempts move on, and what follows their end."""
