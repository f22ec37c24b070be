"""The backends that need nothing but torch. Each runs a program, and knows no algorithm."""
