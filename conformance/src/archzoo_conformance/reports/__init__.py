"""Showing a report: on the terminal, or as one HTML file."""
