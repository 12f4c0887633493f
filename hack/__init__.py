"""Tools for developing Shunter."""
