"""The measured tables in the docs."""
