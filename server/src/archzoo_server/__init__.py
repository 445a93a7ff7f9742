"""`archzoo serve`: OpenAI's HTTP API for any archzoo model."""
