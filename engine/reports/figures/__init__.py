"""Plotly figures as plain JSON values, so that the service need not load plotly to build them."""
