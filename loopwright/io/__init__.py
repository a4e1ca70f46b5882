"""Read input files and write output files for the commands."""
