"""Chunks of rows, rows spread over processes, and sums over them."""
