"""Logs and footage as transitions: tables, Minari data sets and video."""
