"""The scores job."""
