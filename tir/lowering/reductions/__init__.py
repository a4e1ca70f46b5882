"""Lower reductions: their loop nests, accumulators and summation orders."""
