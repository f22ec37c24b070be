"""The one tracer, the program that it makes of a rule, and what every backend is handed."""
