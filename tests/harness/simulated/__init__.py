"""A seeded simulation of all that surrounds `core`. `jobs` drives it, and `pools` adds pools to that."""
