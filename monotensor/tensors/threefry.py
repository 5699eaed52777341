"""The constants of Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011), which random streams use."""

PARITY = 0x1BD11BDA
ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))  # of each four rounds, in turn
INJECTIONS = 5
