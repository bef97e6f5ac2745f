"""Joins the ids of many fields into one list of bags, over the concatenation of their tables."""
