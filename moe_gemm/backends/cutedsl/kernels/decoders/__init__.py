"""A decoder brings one weight format from shared memory into an MMA's A operand."""
