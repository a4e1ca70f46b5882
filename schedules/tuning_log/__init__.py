"""The tuning log: its records, the selection of the best, and their replay in a build."""
