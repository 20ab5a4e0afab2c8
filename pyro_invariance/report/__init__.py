"""Summaries and figures, made from plain values. Matplotlib is imported only when a figure is drawn."""
