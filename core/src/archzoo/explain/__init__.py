"""What `archzoo explain` reports."""
