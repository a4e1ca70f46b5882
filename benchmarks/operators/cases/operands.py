"""The sizes and operands that the families share."""

from benchmarks.operators.case import Scaled, make_input

ROWS = Scaled(2, 128, 1280)  # Tokens, or a batch.
SIDE = Scaled(8, 56, 176)  # Of an image, whose area grows tenfold.
LENGTH = Scaled(100, 10_000, 100_000)  # Of a signal or a vocabulary.
STEPS = Scaled(4, 100, 1000)  # Of a sequence, or a count of boxes.
FEATURES, CHANNELS = 768, 32

MATRIX = make_input(ROWS, FEATURES)
IMAGE = make_input(1, CHANNELS, SIDE, SIDE)
LONG_ROWS = make_input(8, LENGTH)
SHORT_ROWS = make_input(LENGTH, 4)
