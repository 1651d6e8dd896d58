"""Figures from arrays. Each function returns a Matplotlib figure and never shows it."""
