"""Paged attention and MLA."""
