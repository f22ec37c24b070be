"""Linear algebra built from matrix products, which every compiler can lower."""
