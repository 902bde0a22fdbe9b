"""Real environments. They import nothing from the rest of the package."""
