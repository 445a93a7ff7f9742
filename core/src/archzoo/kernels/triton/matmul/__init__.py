"""Matrix products, of plain and of quantised weights."""
