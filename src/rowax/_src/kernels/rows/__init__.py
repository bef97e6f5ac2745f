"""Gathering rows of a table, and its transpose: adding rows to one."""
